"""The settings that each learner adds. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from robustbench_rl.errors import UnsupportedError, unknown
from robustbench_rl.networks.architecture import MAX_SIMULATIONS, MuZeroShape, WorldModelShape
from robustbench_rl.schema import UpToABillion, UpToAMillion, UpToAThousand, UpToATrillion, UpToTenThousand
from robustbench_rl.specs.catalogue import NO_DEFENCE, dedicated_learner
from robustbench_rl.specs.training import NetworkName, Settings, Share


class ReplaySettings(Settings):
    """What learners that train from stored steps share."""

    buffer_size: Annotated[int, Field(ge=100, le=10**9)] = 100_000
    """Steps that the replay buffer holds."""
    learning_starts: UpToATrillion = 5_000
    """Steps collected before the first update."""
    train_every: Annotated[float, Field(ge=1e-3, le=1e6)] = 4
    """Environment steps for each update."""
    explore_start: Share = 1.0
    """Chance of a random action at the start."""
    explore_end: Share = 0.01
    """Chance of a random action after explore_steps."""
    explore_steps: UpToATrillion = 60_000
    """Steps over which exploration falls."""
    explore_repeat: Annotated[float, Field(ge=1, le=1e6)] = 1
    """Mean number of steps for which a random action is held."""
    explore_zeta: Annotated[float, Field(ge=0, le=10)] = 0
    """If above 0, replaces explore_repeat: an action is held for n steps with a chance like n to the minus this."""

    def stored_steps(self) -> dict[str, int]:
        return {"--buffer-size": self.buffer_size}

    def first_update(self) -> int:
        return min(self.learning_starts, self.steps // 2)

    def updates(self) -> float:
        return (self.steps - self.first_update()) / self.train_every


class QSettings(ReplaySettings):
    n_step: UpToAThousand = 3
    """Rewards summed before bootstrapping."""
    prioritise: Share = 0
    """Prioritised replay: a step is drawn in proportion to its TD error to this power; 0 draws uniformly."""
    importance_weights: Share = 0.5
    """How much of the bias of prioritised replay is corrected."""
    target_every: UpToATrillion = 2_000
    """Environment steps between copies to the target network."""
    double: bool = True
    """Whether the online network, not the target, chooses the action to bootstrap from."""
    rewards: Literal["clip", "sqrt", "raw"] = "clip"
    """For learning: clip to [-1, 1], take the square root in units of the smallest reward, or (PPO) normalise."""
    revive_every: Annotated[int, Field(ge=0, le=10**9)] = 0
    """A hidden unit that has had no gradient for this many updates becomes a copy of a busy one; 0 leaves it dead."""
    perturb_once: bool = False
    """Adversarial training: attack each step when it is collected and store the result, as BCL's authors do."""


class DQNSettings(QSettings):
    SHAPE = ("network", "dueling")

    dueling: bool = True
    """Whether a new network has value and advantage streams."""

    def head(self, extra_inputs: int) -> dict[str, Any]:
        return {"head": "dueling" if self.dueling else "plain"}


class IQNSettings(QSettings):
    train_quantiles: UpToTenThousand = 64
    """Quantiles drawn for each prediction, and as many for its target."""
    huber: PositiveFloat = 1.0
    """Errors below this are squared. Quantiles are blurred by about as much."""

    def head(self, extra_inputs: int) -> dict[str, Any]:
        return {"head": "quantile"}


class DistillSettings(ReplaySettings):
    SMOOTHS = False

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
    SPACES = ("discrete", "box")

    rollout_steps: UpToAMillion = 128
    """Steps of each game between updates."""
    epochs: UpToAThousand = 3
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
    reward_gamma: Share | None = None
    """Discount of the return whose deviation normalises the rewards (default: gamma)."""
    standardise: Literal["minibatch", "rollout"] = "minibatch"
    """Over what the advantages are standardised."""
    intrinsic: str | None = None
    """An intrinsic reward of your own, as file.py:factory. With rnd-ppo it takes the place of RND."""
    intrinsic_weight: NonNegativeFloat = 0.1
    """Its weight at the start."""
    intrinsic_decay: Share = 0
    """Share of that weight lost at each environment step."""
    intrinsic_scaling: Literal["rms", "minmax", "none"] = "rms"
    """Divide it by its running standard deviation, stretch each rollout's to [0, 1], or leave it."""
    intrinsic_gamma: Share = 0
    """With rms: take the deviation of the sum discounted by this."""

    def stored_steps(self) -> dict[str, int]:
        return {"--envs and --rollout-steps": min(self.envs * self.rollout_steps, self.steps + self.envs)}

    def updates(self) -> float:
        return self.steps * self.epochs / min(self.batch_size, self.envs * self.rollout_steps)

    def head(self, extra_inputs: int) -> dict[str, Any]:
        return {"head": "actor-critic"}


class RNDSettings(PPOSettings):
    rnd_encoder: Literal["mnih", "pathak"] = "mnih"
    """Convolutions of the predictor and the target. Vectors get an MLP."""
    rnd_features: UpToTenThousand = 128
    """Outputs of the predictor and the target."""
    rnd_init: Literal["orthogonal", "default"] = "orthogonal"
    """How their weights start."""
    rnd_obs_scaling: Literal["rms", "none"] = "rms"
    """Whether they see observations standardised by running statistics."""
    rnd_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Share of each rollout that the predictor learns from."""
    rnd_lr: PositiveFloat = 1e-3
    """The predictor's learning rate."""
    rnd_batch_size: UpToAMillion = 256
    """Samples in one update of the predictor."""


class MuZeroSettings(ReplaySettings):
    ROBUST = False
    SHAPE = ("network", "state_size", "width", "support")

    state_size: Annotated[int, Field(ge=2, le=10_000)] = 50
    """Numbers in a hidden state."""
    width: UpToTenThousand = 64
    """Hidden units of the dynamics and prediction networks."""
    support: UpToTenThousand = 10
    """Values and rewards reach plus or minus support x (support + 2)."""
    simulations: Annotated[int, Field(ge=1, le=MAX_SIMULATIONS)] = 20
    """Simulations in each tree search."""
    unroll: UpToAThousand = 5
    """Steps through the model in each training sample."""
    n_step: UpToAThousand = 10
    """Rewards summed before bootstrapping."""
    value_weight: NonNegativeFloat = 0.5
    """Weight of the value loss."""
    consistency_weight: NonNegativeFloat = 1.0
    """Weight of the distance between imagined states and those of the real next frames; 0 in the paper."""
    root_noise: PositiveFloat = 0.25
    """Concentration of the Dirichlet noise on the root's prior."""
    temperature_end: PositiveFloat = 0.25
    """The temperature on the visit counts falls from 1 to this."""
    demonstrator: str | None = None
    """A model that plays the first games. Its actions are their policy targets, in place of the visit counts."""
    demonstrated_share: Share = 0.5
    """Share of the run that the demonstrator plays."""

    def head(self, extra_inputs: int) -> dict[str, Any]:
        return {"head": "muzero", "planner": MuZeroShape(**self.model_dump(include=set(MuZeroShape.model_fields)))}


class WorldModelSettings(Settings):
    ROBUST = SMOOTHS = False
    SHAPE = ("network", "latents", "memory_size", "mixtures")

    rollout_frames: UpToABillion = 30_000
    """Steps of random play to learn the VAE and the RNN from. The rest of --steps go to the controller."""
    explore_repeat: Annotated[float, Field(ge=1, le=1e6)] = 1
    """Mean number of steps for which a random action is held."""
    latents: UpToTenThousand = 64
    """Size of the VAE's code."""
    vae_updates: Annotated[int, Field(ge=0, le=10**9)] = 3_000
    """Updates of the VAE."""
    kl_weight: NonNegativeFloat = 1.0
    """Weight of the VAE's KL term."""
    memory_size: UpToTenThousand = 32
    """Size of the RNN's state."""
    mixtures: UpToAThousand = 5
    """Gaussians in the forecast of each latent."""
    memory_updates: Annotated[int, Field(ge=0, le=10**9)] = 1_000
    """Updates of the RNN."""
    sequence_steps: Annotated[int, Field(ge=2, le=10_000)] = 16
    """Length of the sequences that the RNN learns from."""
    population: Annotated[int, Field(ge=4, le=10_000)] = 24
    """Controllers in each generation of CMA-ES."""
    trials: UpToTenThousand = 5
    """Episodes that each controller plays."""

    def stored_steps(self) -> dict[str, int]:
        return {"--rollout-frames": self.rollout_frames}

    @model_validator(mode="after")
    def _room(self) -> Self:
        if self.rollout_frames >= self.steps:
            raise ValueError(f"steps ({self.steps}) must exceed rollout_frames ({self.rollout_frames}). Change one.")
        return self

    def head(self, extra_inputs: int) -> dict[str, Any]:
        world = WorldModelShape(**self.model_dump(include=set(WorldModelShape.model_fields)), extra_inputs=extra_inputs)
        return {"head": "world-model", "world": world}


AGENTS: Mapping[str, type[Settings]] = {
    "dqn": DQNSettings,
    "ppo": PPOSettings,
    "iqn": IQNSettings,
    "rnd-ppo": RNDSettings,
    "muzero": MuZeroSettings,
    "world-model": WorldModelSettings,
}
LEARNER_SETTINGS: Mapping[str, type[Settings]] = {**AGENTS, "distill": DistillSettings}


def learner_name(agent: str, robust: str) -> str:
    """Distillation trains any feed-forward agent in the same way, so it is a learner of its own."""
    if agent not in AGENTS:
        raise unknown("agent", agent, AGENTS)
    if robust != NO_DEFENCE and not AGENTS[agent].ROBUST:
        able = ", ".join(name for name, kind in AGENTS.items() if kind.ROBUST)
        raise UnsupportedError(f"{agent} has no robust training. These agents have: {able}.")
    return dedicated_learner(robust) or agent
