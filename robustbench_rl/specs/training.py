"""The settings of `train` that all learners share, with their defaults and help texts."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from robustbench_rl.eps import Eps
from robustbench_rl.schema import (
    Record,
    UpToABillion,
    UpToAMillion,
    UpToAThousand,
    UpToATrillion,
    UpToTenThousand,
    bundled_files,
)
from robustbench_rl.specs.catalogue import DEFENCES, LINF, NO_DEFENCE, adds_to_standard_loss, help_for, known_defence
from robustbench_rl.specs.loading import Smooth
from robustbench_rl.specs.threats import StepShare, known_threat

Share = Annotated[float, Field(ge=0, le=1)]
NetworkName = Literal["tiny", "narrow", "small", "nature", "impala", "vae", "mlp"]
# Settings that only a phase with a robust loss can have.
OF_HARDENING = ("anchor", "pace", "guard", "attacked_share", "start_share")


Robust = Annotated[str, AfterValidator(known_defence)]
KnownThreat = Annotated[str, AfterValidator(known_threat)]


class Settings(Record):
    """What all learners share. A new setting also needs a line in earlier_defaults.toml."""

    SPACES: ClassVar[tuple[str, ...]] = ("discrete",)  # the kinds of action that the learner can train
    ROBUST: ClassVar[bool] = True  # whether the learner has robust losses
    SMOOTHS: ClassVar[bool] = True  # whether it can train with noise on its observations
    SHAPE: ClassVar[tuple[str, ...]] = ("network",)  # settings that a parent's network fixes

    steps: UpToATrillion = 500_000
    """Environment steps to train for."""
    seed: NonNegativeInt = 0
    """Seed of the weights, the games and the exploration."""
    network: NetworkName = "small"
    """Size and kind of a new network; a parent brings its own."""
    envs: UpToTenThousand = 8
    """Games played side by side."""
    levels: UpToABillion = 200
    """Procgen: how many levels to train on."""
    start_level: Annotated[int, Field(ge=0, lt=2**30)] = 0
    """Procgen: the first of those levels."""
    max_steps: UpToABillion | None = None
    """Step limit of episodes in training and its evaluations (default: the game's own limit, or 10000)."""
    batch_size: UpToAMillion = 64
    """Samples in one update."""
    lr: PositiveFloat = 4e-4
    """Adam's learning rate at the start."""
    lr_end: Share = 0.1
    """Share of the learning rate left at the end; it falls linearly."""
    lr_hold: Annotated[float, Field(ge=0, lt=1)] = 0
    """Share of the run before the learning rate starts to fall."""
    warm_up: Share = 0
    """Share of the updates over which the learning rate first rises from 0."""
    adam_eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    max_grad_norm: NonNegativeFloat = 10.0
    """Gradients are scaled down to this norm; 0 leaves them alone."""
    gamma: Share = 0.99
    """Discount."""
    terminal_on_life_loss: bool = False
    """Atari: whether a lost life ends the return that is learnt. The game goes on, and evaluation plays all lives."""
    shaping: NonNegativeFloat = 0
    """PushBlock: weight of the potential-based shaping added to the rewards that are learnt from."""
    smooth: Smooth = 0
    """Add Gaussian noise of this deviation to each new observation, in the unit of eps. The model keeps it."""
    eval_every: Annotated[int, Field(ge=0, le=10**12)] = 0
    """Steps between greedy evaluations that choose the `best` weights; 0 for none."""
    eval_episodes: UpToTenThousand = 30
    """Episodes in each of those evaluations."""
    eval_steps: UpToABillion | None = None
    """In place of eval_episodes: count the episodes that, one after another, end within this many steps."""
    eval_explore: Share = 0
    """Chance of a random action in those evaluations."""

    robust: Annotated[Robust, Field(description=f"The defence. {help_for(DEFENCES)} Or file.py:Class.")] = NO_DEFENCE
    threat: KnownThreat = LINF
    """The threat that the defence trains against, as for evaluate."""
    step_share: StepShare = 1
    eps: Eps = 0
    """The eps that the ramp ends at: in 1/255, or in the parent's or the threat's own unit."""
    eps_start: Eps = 0
    """The eps that the ramp starts from."""
    ramp: Literal["linear", "quartic", "exponential"] = "quartic"
    """Shape of the ramp's first quarter; the rest is linear."""
    ramp_foldings: Annotated[float, Field(gt=0, le=100)] = 5.0
    """How many times an exponential ramp grows by the factor e in that quarter."""
    ramp_start: Share = 0.0
    """Share of the run before the ramp starts."""
    ramp_end: Share = 8 / 9
    """Share of the run at which the ramp ends."""
    kappa: Share = 0.8
    """Weight of the standard loss; the robust loss has the rest."""
    kappa_end: Share | None = None
    """If given, kappa moves linearly to this value."""
    kappa_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of the run over which it moves."""
    robust_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of each batch that the robust loss is taken on."""
    inner_attack: Literal["ri-fgsm", "pgd"] = "ri-fgsm"
    """How adversarial training finds its examples."""
    inner_steps: UpToTenThousand = 10
    """Steps of the inner PGD; each moves 2 eps / steps."""
    inner_start: Literal["random", "clean"] = "random"
    """Where the inner attack starts."""
    inner_loss: Literal["value", "own-value", "action"] = "value"
    """What it lowers: the expected clean score, the expected attacked score, or the chosen action's probability."""
    bounds: Literal["margin", "interval"] = "margin"
    """RADIAL: bound each gap between scores, or each score on its own as the paper does."""
    clip_box: bool = True
    """RADIAL: clip the box to [0, 1]. That is tighter, but the first layer's bounds are then no longer free."""

    car_temperature: PositiveFloat = 1.0
    """car: the temperature of the softmax that weighs a batch's errors. A high one gives their mean."""
    worst_weight: NonNegativeFloat = 0.8
    """wocar with PPO: the weight of the worst-attack value beside the advantage, at the end. It rises from 0."""
    adversary: Literal["ppo", "director"] = "director"
    """atla: the adversary writes the perturbation, or says which way to push the action, which is PA-ATLA."""
    adversary_lr: PositiveFloat = 3e-3
    """atla: the adversary's learning rate."""
    ibp_weight: Share = 0.5
    """mtl-ibp: the weight of the loss on bounds; that on adversarial examples has the rest."""

    attacked_share: Share = 0
    """Share of the games that are played under attack, at the eps that training has reached."""
    play_attack: str = "pgd"
    """The attack on those games, as for evaluate. It must attack one step at a time."""
    start_share: Share = 0
    """Share of the episodes that start from a state that an attack has led the parent to."""
    start_attack: str = "beam"
    """That attack, as for evaluate."""

    anchor: NonNegativeFloat = 0
    """Weight of the distance to the frozen parent, which also gives the robust loss its action; 0 for no anchor."""
    gap_scale: Annotated[float, Field(ge=1, le=100)] = 1
    """Factor on the parent's gaps between scores, for one whose gaps are smaller than the noise of training."""
    pace: bool = False
    """Raise eps only as fast as the network can bear, in place of the ramp."""
    max_regret: Annotated[float, Field(gt=0, lt=1)] = 0.35
    """Pacing: eps waits while an attacker can take more than this share of what is at stake."""
    pace_share: Annotated[float, Field(gt=0, le=1)] = 0.3
    """Pacing: share of the updates in which eps arrives if it never waits."""
    guard: bool = False
    """Watch the clean return. After a collapse, go back to the last good weights and slow down."""
    guard_checks: Annotated[int, Field(ge=1, le=1000)] = 4
    """How many times the guard looks; the last is at the end."""
    guard_episodes: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """Episodes in each look, and in the comparisons with the parent and blind play (default: by their length)."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.robust != "none" and self.eps == 0:
            raise ValueError(f"--robust {self.robust} needs --eps, the size of perturbation to train for.")
        if self.robust == "none" and self.eps > 0:
            raise ValueError(f"--eps has no effect without --robust. Add --robust with one of: {', '.join(DEFENCES)}.")
        if self.robust == "none" and (self.threat != LINF or self.step_share < 1):
            raise ValueError("--threat and --step-share have no effect without --robust. Add --robust at.")
        if self.smooth and not self.SMOOTHS:
            raise ValueError("This learner cannot train with --smooth. Use dqn, iqn, ppo, rnd-ppo or muzero.")
        if self.eps_start > self.eps:
            raise ValueError(f"eps_start ({self.eps_start:g}) is above eps ({self.eps:g}). The ramp must rise.")
        if self.ramp_start > self.ramp_end:
            raise ValueError("ramp_start is after ramp_end. Swap them.")
        if not adds_to_standard_loss(self.robust) and any(getattr(self, key) for key in OF_HARDENING):
            raise ValueError(
                "The anchor, pacing, the guard, attacked games and --start-share need a robust loss other than distill."
            )
        return self

    def stored_steps(self) -> dict[str, int]:
        """How many steps the run holds at once, by the flags that set that."""
        return {}

    def first_update(self) -> int:
        """The step at which learning starts."""
        return 0

    def updates(self) -> float:
        """About how many updates the run takes."""
        return self.steps / self.batch_size

    def head(self, extra_inputs: int) -> dict[str, Any]:
        """The fields of a new network's Architecture that go beyond its trunk."""
        return {"head": "plain"}


class RunOptions(Record):
    """What `train` and `curriculum` share. A folder may be resumed with other values."""

    final_attack: bool = True
    """End by playing the hardened model under the standard attack. Without that, no robustness is claimed."""
    tensorboard: bool = False
    """Also write each learning curve for TensorBoard."""
    precision: Literal["auto", "fp32"] = "auto"
    """With auto, nature, impala and DQN on Atari update in bfloat16 on a CPU that has it. Robust losses never do."""


class TrainingMachine(RunOptions):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    threads: UpToAThousand | None = None
    """CPU threads (default: every core for nature and impala; else few, and the other cores step Atari games)."""


def training_recipes() -> dict[str, Path]:
    return bundled_files("recipes", "train")
