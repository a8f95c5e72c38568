"""What an attacker may do to an observation: the norm, the unit of eps and the valid range. Imports no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

PIXEL_MAX = 255

_constants: dict[object, Tensor] = {}  # never emptied, since graphs read their memory


class Ball(NamedTuple):
    """For each row of a batch, the valid observations within `radius` of `centre` in the L-infinity norm."""

    centre: Tensor
    radius: Tensor  # one value, or one for each row; it broadcasts against `centre`
    low: Tensor
    high: Tensor

    def project(self, point: Tensor) -> Tensor:
        return point.clamp(self.low, self.high)

    def is_beyond_radius(self, point: Tensor) -> Tensor:
        """[B], by more than rounding. A point that only leaves the valid range is not."""
        room = self.radius * (1 + 1e-3) + 1e-6 * (1 + self.centre.abs())
        return ((point - self.centre).abs() > room).flatten(1).any(1)

    def steepest_step(self, point: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        """The move of that size which most raises a function with this gradient, projected."""
        return point.addcmul(gradient.sign(), _as_tensor(size, point)).clamp_(self.low, self.high)

    def sample(self, uniform: Tensor) -> Tensor:
        """A uniformly random point from draws in [0, 1). It may still lie outside the valid range."""
        return self.centre + self.radius * (2 * uniform - 1)

    def sample_in_place(self, uniform: Tensor) -> Tensor:
        """As `sample`, to rounding, in the memory of the draws."""
        return uniform.mul_(2 * self.radius).sub_(self.radius).add_(self.centre)


@dataclass(frozen=True)
class ThreatModel:
    """By default, observations lie in [0, 1] and eps counts pixel values."""

    eps_per_unit: float = PIXEL_MAX  # the eps that moves an observation by 1
    low: float | tuple[float, ...] = 0  # one for all, or one for each entry of a vector; may be infinite
    high: float | tuple[float, ...] = 1
    may_leave_range: bool = False  # whether a true observation can; the attacker may then leave it where it is
    whole_pixels: bool = False

    def radius(self, eps: float) -> float:
        """From eps as users give it, to the scale of observations."""
        return (math.floor(eps) if self.whole_pixels else eps) / self.eps_per_unit

    def ball(self, obs: Tensor, radius: Tensor | float) -> Ball:
        least, most = (constant_like(obs, end) if isinstance(end, tuple) else end for end in (self.low, self.high))
        low, high = (obs - radius).clamp_(min=least), (obs + radius).clamp_(max=most)
        if self.may_leave_range:
            low, high = low.minimum(obs), high.maximum(obs)
        return Ball(obs, _as_tensor(radius, obs), low, high)

    def as_shown(self, obs: Tensor) -> Tensor:
        """With `whole_pixels`, the nearest observations that a screen can show."""
        return (obs.detach() * PIXEL_MAX).round_().div_(PIXEL_MAX) if self.whole_pixels else obs


def constant_like(like: Tensor, values: tuple[float, ...]) -> Tensor:
    """It is copied to the device only once, since a CUDA graph cannot capture that. Never write to it."""
    if (key := (values, like.dtype, like.device)) not in _constants:
        _constants[key] = like.new_tensor(values)
    return _constants[key]


def _as_tensor(value: Tensor | float, like: Tensor) -> Tensor:
    return like.new_full((), value) if isinstance(value, int | float) else value


def array_from_pixels(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.divide(pixels, PIXEL_MAX, dtype=np.float32)


def from_pixels(pixels: Tensor) -> Tensor:
    return pixels.float().div_(PIXEL_MAX)


def to_pixels(obs: Tensor) -> Tensor:
    """For showing to people."""
    return obs.mul(PIXEL_MAX).round().clamp(0, PIXEL_MAX).byte()
