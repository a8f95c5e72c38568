"""The valid range of a game's observations, the unit of eps on them, and conversions from and to pixels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

PIXEL_MAX = 255

_constants: dict[object, Tensor] = {}  # never emptied, since CUDA graphs read their memory


@dataclass(frozen=True)
class ObservationRange:
    """By default, observations lie in [0, 1] and eps counts pixel values."""

    eps_per_unit: float = PIXEL_MAX  # the eps that moves an observation by 1
    low: float | tuple[float, ...] = 0  # one for all, or one for each entry of a vector; may be infinite
    high: float | tuple[float, ...] = 1
    may_leave_range: bool = False  # whether a true observation can; the attacker may then leave it where it is
    whole_pixels: bool = False

    def radius(self, eps: float) -> float:
        """Converts eps as users give it to the scale of observations."""
        return (math.floor(eps) if self.whole_pixels else eps) / self.eps_per_unit

    def limits(self, obs: Tensor, reach: Tensor | float) -> tuple[Tensor, Tensor]:
        """The lowest and the highest valid value within `reach` of each entry."""
        least, most = (constant_like(obs, end) if isinstance(end, tuple) else end for end in (self.low, self.high))
        low, high = (obs - reach).clamp_(min=least), (obs + reach).clamp_(max=most)
        return (low.minimum(obs), high.maximum(obs)) if self.may_leave_range else (low, high)

    def as_shown(self, obs: Tensor) -> Tensor:
        """With `whole_pixels`, the nearest observations that a screen can show."""
        return (obs.detach() * PIXEL_MAX).round_().div_(PIXEL_MAX) if self.whole_pixels else obs


def constant_like(like: Tensor, values: tuple[float, ...]) -> Tensor:
    """It is copied to the device only once, since a CUDA graph cannot capture that. Never write to it."""
    if (key := (values, like.dtype, like.device)) not in _constants:
        _constants[key] = like.new_tensor(values)
    return _constants[key]


def to_pixels(obs: Tensor) -> Tensor:
    """Observations as bytes, for a picture."""
    return obs.mul(PIXEL_MAX).round().clamp(0, PIXEL_MAX).byte()


def to_tensor(batch: NDArray[Any] | Tensor, device: Any = "cpu") -> Tensor:
    """Stacked observations as float32. Bytes travel to the device as bytes."""
    import torch

    if isinstance(batch, np.ndarray) and batch.dtype == np.uint8 and torch.device(device).type == "cpu":
        return torch.from_numpy(np.divide(batch, PIXEL_MAX, dtype=np.float32))  # several times faster than torch
    obs = torch.as_tensor(batch, device=device)
    return obs.float().div_(PIXEL_MAX) if obs.dtype == torch.uint8 else obs
