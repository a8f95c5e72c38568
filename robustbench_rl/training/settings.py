"""Every training setting, with its default and its help text. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from robustbench_rl.eps import Eps
from robustbench_rl.errors import unknown
from robustbench_rl.schema import Record

Share = Annotated[float, Field(ge=0, le=1)]
Robust = Literal["none", "at", "radial", "distill"]
NetworkName = Literal["tiny", "narrow", "small", "nature", "impala", "mlp"]


class Settings(Record):
    """What all learners share."""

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
    """Cut training episodes off after this many steps (default: the game's own limit, or 10000)."""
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
    eval_every: NonNegativeInt = 0
    """Steps between greedy evaluations that choose the `best` weights; 0 for none."""
    eval_episodes: PositiveInt = 30
    """Episodes in each of those evaluations."""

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


class ReplaySettings(Settings):
    """What learners that train from stored steps share."""

    buffer_size: Annotated[int, Field(ge=100)] = 100_000
    """Steps that the replay buffer holds."""
    learning_starts: PositiveInt = 5_000
    """Steps collected before the first update."""
    train_every: PositiveFloat = 4
    """Environment steps for each update."""
    explore_start: Share = 1.0
    """Chance of a random action at the start."""
    explore_end: Share = 0.01
    """Chance of a random action after explore_steps."""
    explore_steps: PositiveInt = 60_000
    """Steps over which exploration falls."""
    explore_repeat: Annotated[float, Field(ge=1)] = 1
    """Mean number of steps for which a random action is held."""


class DQNSettings(ReplaySettings):
    n_step: PositiveInt = 3
    """Rewards summed before bootstrapping."""
    target_every: PositiveInt = 2_000
    """Environment steps between copies to the target network."""
    dueling: bool = True
    """Whether a new network has value and advantage streams."""


class DistillSettings(ReplaySettings):
    student: NetworkName | Literal["gated"] | None = None
    """Distillation: the network to train (default: the parent's). It is new unless the parent is one."""
    merge_frames: bool = False
    """Distillation: give one action to frames that an attacker can make look alike. Slow beyond 20,000 frames."""
    margin_scale: PositiveFloat = 20.0
    """Distillation: factor on the bounded score gaps inside the cross-entropy."""
    gap_floor: NonNegativeFloat = 0.1
    """Distillation: least weight of a wrong action, relative to the teacher's mean gap."""
    student_share: Share = 0.25
    """Distillation: share of the games that the student plays."""


class PPOSettings(Settings):
    rollout_steps: PositiveInt = 128
    """Steps of each game between updates."""
    epochs: PositiveInt = 3
    """Passes over each rollout."""
    gae_lambda: Share = 0.95
    """Lambda of generalised advantage estimation."""
    clip: PositiveFloat = 0.2
    """Clip range of the probability ratio and of the value."""
    entropy_weight: NonNegativeFloat = 0.01
    """Weight of the entropy bonus."""
    value_weight: NonNegativeFloat = 0.5
    """Weight of the value loss."""
    rewards: Literal["normalise", "clip", "raw"] = "normalise"
    """How rewards are scaled for learning."""


AGENTS: Mapping[str, type[Settings]] = {"dqn": DQNSettings, "ppo": PPOSettings}
LEARNER_SETTINGS: Mapping[str, type[Settings]] = {**AGENTS, "distill": DistillSettings}


def learner_name(agent: str, values: Mapping[str, Any]) -> str:
    """Distillation trains any kind of agent in the same way, so it is a learner of its own."""
    if agent not in AGENTS:
        raise unknown("agent", agent, AGENTS)
    return "distill" if values.get("robust") == "distill" else agent
