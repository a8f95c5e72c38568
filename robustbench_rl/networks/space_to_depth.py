"""A convolution that folds blocks of pixels into channels where that is faster. It gives the same sums."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _reorder(blocks: Tensor, order: tuple[int, ...]) -> Tensor:
    """A contiguous copy with all axes but the last in another order.

    The last axis is short. On a CPU, NumPy copies it as one wide item many times faster than torch does.
    """
    if not blocks.is_cpu:
        return blocks.permute(*order, -1).contiguous()
    data = blocks.detach().contiguous().view(torch.uint8).numpy()
    result = blocks.new_empty(*(blocks.shape[axis] for axis in order), blocks.shape[-1])
    item = f"V{data.shape[-1]}"
    result.view(torch.uint8).numpy().view(item)[...] = data.view(item).transpose(*order, -1)
    return result


def fold(images: Tensor, block: int) -> Tensor:
    """[N, C, H, W] to [N, C * block * block, H / block, W / block], channels last."""
    if images.requires_grad and torch.is_grad_enabled():
        folded: Tensor = _Fold.apply(images, block)
        return folded
    n, c, h, w = images.shape
    blocks = images.reshape(n, c, h // block, block, w // block, block)
    return _reorder(blocks, (0, 2, 4, 1, 3)).flatten(3).permute(0, 3, 1, 2)


def unfold(folded: Tensor, block: int) -> Tensor:
    """The inverse of `fold`."""
    n, c, h, w = folded.shape
    blocks = folded.permute(0, 2, 3, 1).reshape(n, h, w, c // block**2, block, block)
    return _reorder(blocks, (0, 3, 1, 4, 2)).view(n, c // block**2, h * block, w * block)


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, block: int) -> Tensor:
        ctx.block = block
        return fold(images, block)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return unfold(gradients[0], ctx.block), None


def fold_size(layer: nn.Conv2d, images: Tensor) -> int:
    """The size of the pixel blocks to fold into channels before `layer`, or 1 for none.

    Gradients of a strided convolution over few channels are very slow. Folding each stride-sized
    block gives the same sums as an unstrided convolution over many channels.
    """
    block = layer.stride[0]
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    even = all(size % block == 0 for size in (*images.shape[2:], *layer.kernel_size))
    return block if even and layer.in_channels < 8 and geometry == ((block, block), (0, 0), (1, 1), 1) else 1


def transposes_in_blocks(images: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> bool:
    """Whether `weight_in_blocks` applies. The transpose at stride 2 is slow over many channels too."""
    even = not any(side % 2 for side in (*images.shape[2:], *weight.shape[2:]))
    return even and (stride, padding) == ([2, 2], [0, 0])


def weight_in_blocks(weight: Tensor) -> Tensor:
    """An unstrided transpose with this weight gives the gradient of each 2x2 block, for `blocks_to_pixels`."""
    return weight.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def blocks_to_pixels(blocks: Tensor) -> Tensor:
    n, channels, height, width = blocks.shape
    rows = blocks.permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(2, 3)
    return rows.reshape(n, 2 * height, 2 * width, channels // 4).permute(0, 3, 1, 2)


def convolve(layer: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply `layer` with the given parameters in place of its own."""
    if (block := fold_size(layer, images)) > 1:
        return F.conv2d(fold(images, block), fold(weight, block), bias)
    return layer._conv_forward(images, weight, bias)


class Conv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, input, self.weight, self.bias)
