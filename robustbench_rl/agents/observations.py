"""From what environments give to what policies take."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_tensor(batch: NDArray[Any] | Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Stacked observations as float32 in [0, 1]. Bytes travel to the device as bytes."""
    if isinstance(batch, np.ndarray) and batch.dtype == np.uint8 and torch.device(device).type == "cpu":
        return torch.from_numpy(np.divide(batch, 255, dtype=np.float32))  # several times faster than torch
    obs = torch.as_tensor(batch, device=device)
    return obs.float().div_(255) if obs.dtype == torch.uint8 else obs


def to_whole_pixels(obs: Tensor) -> Tensor:
    """The nearest observations that a screen of bytes can show."""
    return (obs.detach() * 255).round_().div_(255)
