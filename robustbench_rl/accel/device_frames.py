"""A replay buffer's observations in a GPU's memory. Each is uploaded once, not each time it is sampled."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MOST_OF_GPU = 0.5  # of its free memory


class DeviceFrames:
    """Frames in a GPU's memory, which are read and written with NumPy's indices."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: torch.device) -> None:
        self._values = torch.zeros(shape, dtype=getattr(torch, dtype.name), device=device)

    def __getitem__(self, at: Any) -> Tensor:
        return self._values[tuple(map(self._upload, at))]

    def __setitem__(self, at: Any, obs: NDArray[Any]) -> None:
        self._values[tuple(map(self._upload, at))] = self._upload(obs)

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return torch.as_tensor(values, device=self._values.device)


def frame_store(shape: tuple[int, ...], dtype: np.dtype[Any], device: torch.device) -> DeviceFrames | NDArray[Any]:
    """Storage for frames, filled with zeros: on the GPU if it has room, and otherwise an array."""
    fits = _has_room(device, int(np.prod(shape)) * dtype.itemsize)
    return DeviceFrames(shape, dtype, device) if fits else np.zeros(shape, dtype)


def _has_room(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and size <= _MOST_OF_GPU * torch.cuda.mem_get_info(device)[0]
