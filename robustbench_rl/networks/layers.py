"""The layers that torch.nn lacks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Centre(nn.Module):
    """Subtracts the average observation and scales up what is left, so that small sprites stand out."""

    shift: Tensor
    scale: Tensor

    def __init__(self, obs_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(obs_shape))
        self.register_buffer("scale", torch.ones(obs_shape[0], *[1] * (len(obs_shape) - 1)))

    def fit(self, obs: Tensor) -> None:
        mean = obs.mean(0)
        spread = (obs - mean).transpose(0, 1).flatten(1).std(1).view_as(self.scale)
        self.scale.copy_(1 / (spread + 1 / 8))  # at most 8, however still the screen is
        self.shift.copy_(-mean * self.scale)

    def forward(self, obs: Tensor) -> Tensor:
        return torch.addcmul(self.shift, obs, self.scale)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(input)
        return input + output


_WIDE_TYPES = {16: torch.complex128, 8: torch.int64, 4: torch.int32}  # by size in bytes


class _SwapAxes(torch.autograd.Function):
    """A contiguous copy with axes 2 and 3 of five swapped.

    The last axis is short, and copying it as a few wide numbers is many times faster.
    """

    @staticmethod
    def forward(ctx: Any, blocks: Tensor) -> Tensor:
        run = blocks.shape[-1] * blocks.element_size()
        offset = blocks.storage_offset() * blocks.element_size()
        wide = next((kind for size, kind in _WIDE_TYPES.items() if run % size == offset % size == 0), blocks.dtype)
        n, rows, a, b, last = blocks.shape
        swapped = blocks.reshape(-1).view(wide).view(n, rows, a, b, -1).transpose(2, 3)
        return swapped.reshape(-1).view(blocks.dtype).view(n, rows, b, a, last)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _SwapAxes.forward(ctx, gradients[0])


def _fold(images: Tensor, block: int) -> Tensor:
    """[N, C, H, W] to [N, block * block * C, H / block, W / block], channels last."""
    n, c, h, w = images.shape
    blocks = images.permute(0, 2, 3, 1).reshape(n, h // block, block, w // block, block * c)
    folded: Tensor = _SwapAxes.apply(blocks)
    return folded.view(n, h // block, w // block, -1).permute(0, 3, 1, 2)


def convolve(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply `layer` with the given parameters, as fast as we know how.

    Gradients of a strided convolution over few channels are very slow. Folding each stride-sized
    block of pixels into channels gives the same sums as an unstrided convolution over many.
    """
    block = layer.stride[0]
    sizes = (*images.shape[2:], *layer.kernel_size)
    simple = (layer.stride, layer.padding, layer.dilation, layer.groups) == ((block, block), (0, 0), (1, 1), 1)
    if simple and block > 1 and layer.in_channels < 8 and all(size % block == 0 for size in sizes):
        return F.conv2d(_fold(images, block), _fold(weight, block), bias)
    return layer._conv_forward(images, weight, bias)


class Conv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, input, self.weight, self.bias)
