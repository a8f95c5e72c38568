"""The training settings that all learners share, with defaults and help texts. Imports no torch."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from robustbench_rl.eps import Eps
from robustbench_rl.schema import Record

Share = Annotated[float, Field(ge=0, le=1)]
Robust = Literal["none", "at", "radial", "distill"]
NetworkName = Literal["tiny", "narrow", "small", "nature", "impala", "vae", "mlp"]


class Settings(Record):
    """What all learners share."""

    ROBUST: ClassVar[bool] = True  # whether the learner has robust losses
    SHAPE: ClassVar[tuple[str, ...]] = ("network",)  # settings that a parent's network fixes

    steps: PositiveInt = 500_000
    """Environment steps to train for."""
    seed: NonNegativeInt = 0
    """Seed of the weights, the games and the exploration."""
    network: NetworkName = "small"
    """Size and kind of a new network; a parent brings its own."""
    envs: PositiveInt = 8
    """Games played side by side."""
    levels: PositiveInt = 200
    """Procgen: train on levels 0 to this number less one."""
    max_steps: PositiveInt | None = None
    """Step limit of episodes in training and its evaluations (default: the game's own limit, or 10000)."""
    batch_size: PositiveInt = 64
    """Samples in one update."""
    lr: PositiveFloat = 4e-4
    """Adam's learning rate at the start."""
    lr_end: Share = 0.1
    """Share of the learning rate left at the end; it falls linearly."""
    adam_eps: PositiveFloat = 1e-8
    """Adam's epsilon."""
    max_grad_norm: PositiveFloat = 10.0
    """Gradients are scaled down to this norm."""
    gamma: Share = 0.99
    """Discount."""
    shaping: NonNegativeFloat = 0
    """PushBlock: weight of the potential-based shaping added to the rewards that are learnt from."""
    eval_every: NonNegativeInt = 0
    """Steps between greedy evaluations that choose the `best` weights; 0 for none."""
    eval_episodes: PositiveInt = 30
    """Episodes in each of those evaluations."""
    eval_steps: PositiveInt | None = None
    """In place of eval_episodes: count the episodes that, one after another, end within this many steps."""
    eval_explore: Share = 0
    """Chance of a random action in those evaluations."""

    robust: Robust = "none"
    """Robust loss: adversarial examples, interval bounds, or distilling the parent through bounds."""
    eps: Eps = 0
    """The eps that the ramp ends at, in 1/255."""
    eps_start: Eps = 0
    """The eps that the ramp starts from, in 1/255."""
    ramp: Literal["linear", "quartic", "exponential"] = "quartic"
    """Shape of the ramp's first quarter; the rest is linear."""
    ramp_start: Share = 0.0
    """Share of the run before the ramp starts."""
    ramp_end: Share = 8 / 9
    """Share of the run at which the ramp ends."""
    kappa: Share = 0.8
    """Weight of the standard loss; the robust loss has the rest."""
    kappa_end: Share | None = None
    """If given, kappa moves linearly to this value over the run."""
    inner_attack: Literal["ri-fgsm", "pgd"] = "ri-fgsm"
    """How adversarial training finds its examples."""
    inner_steps: PositiveInt = 10
    """Steps of the inner PGD; each moves 2 eps / steps."""
    inner_loss: Literal["value", "action"] = "value"
    """What the inner attack lowers: the expected score, or the chosen action's probability."""
    bounds: Literal["margin", "interval"] = "margin"
    """RADIAL: bound each gap between scores, or each score on its own as the paper does."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.robust != "none" and self.eps == 0:
            raise ValueError(f"--robust {self.robust} needs --eps, the size of perturbation to train for.")
        if self.robust == "none" and self.eps > 0:
            raise ValueError("--eps has no effect without --robust. Add --robust at, radial or distill.")
        if self.eps_start > self.eps:
            raise ValueError(f"eps_start ({self.eps_start:g}) is above eps ({self.eps:g}). The ramp must rise.")
        if self.ramp_start > self.ramp_end:
            raise ValueError("ramp_start is after ramp_end. Swap them.")
        return self

    def head(self, extra_inputs: int) -> dict[str, Any]:
        """The fields of a new network's Architecture that go beyond its trunk."""
        return {"head": "plain"}
