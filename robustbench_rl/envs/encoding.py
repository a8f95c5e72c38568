"""How a game's own values are turned into what a policy, or an attacker, works on. Imports no torch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from robustbench_rl.schema import Record

Values = NDArray[np.float64]

# The deviation of an entry that was always 0 in training. Today's MuJoCo fills some, and the agent must still see 0.
NEVER_VARIED = 1e30
NO_GAIN = (1.0,)


class Encoding(NamedTuple):
    """gain * clip((raw - shift) / scale, low, high). Each tuple has one number, or one for each entry of a vector."""

    shift: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    low: float = -np.inf
    high: float = np.inf
    gain: tuple[float, ...] = NO_GAIN

    @classmethod
    def to_unit(cls, low: tuple[float, ...], high: tuple[float, ...]) -> "Encoding":
        return cls(low, tuple(np.subtract(high, low).tolist()), 0, 1)

    def unclipped(self) -> "Encoding":
        return Encoding(self.shift, self.scale, gain=self.gain)

    def measured_in(self, deviations: Sequence[float]) -> "Encoding":
        """With the gain that makes a step of 1 one of these deviations. An entry that never varied keeps its size."""
        own, wanted = np.broadcast_arrays(self.scale, deviations)
        gain = np.where(np.maximum(own, wanted) < NEVER_VARIED, own / wanted, 1)
        return self._replace(gain=NO_GAIN if (gain == 1).all() else tuple(gain.tolist()))

    def encode(self, raw: NDArray[Any]) -> Values:
        return self.encoder()(raw)

    def encoder(self) -> Callable[[NDArray[Any]], Values]:
        """A faster form of `encode`, for calling at every step."""
        shift, scale, gain = np.array(self.shift), np.array(self.scale), np.array(self.gain)
        return lambda raw: gain * np.minimum(np.maximum((raw - shift) / scale, self.low), self.high)


class Normaliser(Record):
    """Running statistics that an agent was trained behind."""

    mean: tuple[float, ...]
    deviation: tuple[PositiveFloat, ...]
    clip: NonNegativeFloat

    @model_validator(mode="after")
    def _alike(self) -> Self:
        if len(self.mean) != len(self.deviation):
            raise ValueError("a normaliser needs as many deviations as means.")
        return self

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.mean, self.deviation, -self.clip, self.clip)

    def repeated_to(self, size: int) -> "Normaliser":
        """The normaliser for a stack of frames, each of which was normalised on its own."""
        count = size // len(self.mean)
        return self.model_copy(update={"mean": self.mean * count, "deviation": self.deviation * count})


class RawForm(NamedTuple):
    """The shape and the range of observations as the game itself gives them."""

    shape: tuple[int, ...]
    channels_last: bool = False
    low: tuple[float, ...] = (0.0,)  # may be infinite
    high: tuple[float, ...] = (255.0,)
