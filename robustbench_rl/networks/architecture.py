"""The description of a network that a model card stores. Imports no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from robustbench_rl.schema import Record

Conv = tuple[PositiveInt, PositiveInt, PositiveInt]  # channels, kernel, stride
Head = Literal["dueling", "plain", "actor-critic", "quantile", "muzero", "world-model", "gaussian", "gaussian-lstm"]

NATURE_CONVS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
MAX_SIMULATIONS = 1000


class MuZeroShape(Record):
    """What MuZero has beyond its trunk."""

    state_size: PositiveInt
    width: PositiveInt
    """Hidden units of the dynamics and prediction networks."""
    support: PositiveInt
    """Squashed values and rewards are distributions over the whole numbers from minus this to this."""
    gamma: Annotated[float, Field(ge=0, le=1)]
    simulations: Annotated[int, Field(ge=1, le=MAX_SIMULATIONS)]


class WorldModelShape(Record):
    """What a World Model has beyond its trunk."""

    latents: PositiveInt
    memory_size: PositiveInt
    mixtures: PositiveInt
    extra_inputs: NonNegativeInt = 0
    """The last channels that each hold one number. They go to the controller directly."""


class UserModule(Record):
    """A network of the user's own."""

    factory: str | None = None
    """What makes it, as file.py:Class from the folder that it was trained in."""


class Architecture(Record):
    obs_shape: tuple[PositiveInt, ...]
    actions: PositiveInt
    head: Head
    convs: tuple[Conv, ...] = ()
    """Unpadded convolutions, each followed by a ReLU."""
    impala: tuple[PositiveInt, ...] = ()
    """Channels of each IMPALA stage."""
    hidden: tuple[PositiveInt, ...] = ()
    """Fully connected layers. The last one comes once for each dueling stream or each quantile.

    A Gaussian policy has them all twice, with tanh: for its mean and for its value. With an LSTM, this is its size.
    """
    inputs: Literal["raw", "centred", "gated"] = "raw"
    """What first happens to an observation: nothing, the layer Centre or the layer Gate."""
    planner: MuZeroShape | None = None
    world: WorldModelShape | None = None
    own: UserModule | None = None
    """If given, the scores come from the user's module, and the layers above are only PPO's critic."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for head, part in (("muzero", "planner"), ("world-model", "world")):
            if (self.head == head) != (getattr(self, part) is not None):
                raise ValueError(f'architecture.{part} goes with head = "{head}", and each needs the other.')
        if self.own and self.head not in ("plain", "actor-critic"):
            raise ValueError('architecture.own goes with head = "plain" or "actor-critic".')
        return self

    @property
    def space(self) -> str:
        """The kind of action that its head gives."""
        return "box" if self.head.startswith("gaussian") else "discrete"

    @property
    def is_large(self) -> bool:
        """Whether, on a CPU, its arithmetic outweighs the cost of calling its layers."""
        return bool(self.impala) or len(self.convs) >= len(NATURE_CONVS)

    def encoder(self, outputs: int) -> "Architecture":
        """The same trunk, ending in one linear layer."""
        return self.model_copy(
            update={"head": "plain", "actions": outputs, "planner": None, "world": None, "own": None}
        )
