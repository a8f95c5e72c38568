"""From what environments give to what policies take."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.threat_model import array_from_pixels, from_pixels


def to_tensor(batch: NDArray[Any] | Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Stacked observations as float32. Bytes travel to the device as bytes."""
    if isinstance(batch, np.ndarray) and batch.dtype == np.uint8 and torch.device(device).type == "cpu":
        return torch.from_numpy(array_from_pixels(batch))  # several times faster than torch
    obs = torch.as_tensor(batch, device=device)
    return from_pixels(obs) if obs.dtype == torch.uint8 else obs
