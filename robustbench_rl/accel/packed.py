"""Frozen CPU layers whose weights are laid out once for oneDNN, in place of on every call."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.networks.layers import Centre
from robustbench_rl.networks.space_to_depth import (
    blocks_to_pixels,
    fold,
    fold_size,
    transposes_in_blocks,
    unfold,
    weight_in_blocks,
)
from robustbench_rl.user_code.generators import GlobalGenerators

Backward = Callable[[Tensor], Tensor]  # from the gradient of a layer's outputs to that of its inputs

_ops: Any = torch.ops.mkldnn
_aten: Any = torch.ops.aten
_TYPICAL_BATCH = 20  # only a hint for the layout; any batch size works
_ONES = [1, 1]
_FULL_VECTOR = 16  # channels


@cache
def available(dtype: torch.dtype = torch.float32) -> bool:
    """The one guard on the operators here, which are private to PyTorch and may be missing or change.

    They must give a small plain network's outputs and gradients. If not, callers keep the plain layers.
    """
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # elsewhere they are no faster
        return False
    with GlobalGenerators(0).in_use(), torch.enable_grad():
        first, conv, linear = nn.Conv2d(3, 8, 3, 1, 1), nn.Conv2d(8, 4, 3, 2, 1), nn.Linear(4 * 3 * 3, 2)
        nn.ModuleList([first, conv, linear]).to(dtype).requires_grad_(False)
        pool, images = nn.MaxPool2d(3, 2, 1), torch.rand(3, 3, 12, 12).to(dtype).requires_grad_()
        tolerance = (1e-4, 1e-5) if dtype == torch.float32 else (3e-2, 1e-3)
        pooled = pool(first(images))
        features = conv(pooled).relu()
        plain = linear(features.permute(0, 2, 3, 1).flatten(1))
        try:
            layers = PackedStem(first, pool), PackedConv(conv, True, pooled.detach())
            ours = Chain([*layers, PackedFlatten(), PackedLinear(linear, False)])(images)
            results = [(out, *torch.autograd.grad(out.square().sum(), images)) for out in (ours, plain)]
            return all(torch.allclose(ours, theirs, *tolerance) for ours, theirs in zip(*results, strict=True))
        except (AttributeError, RuntimeError, TypeError):
            return False


class Packed(ABC):
    @abstractmethod
    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]: ...


class Chain(nn.Module, Packed):
    """Packed layers as one node of the graph. On small batches, autograd's nodes cost as much as their arithmetic."""

    def __init__(self, layers: Iterable[Packed]) -> None:
        super().__init__()
        self.layers = tuple(layers)

    def forward(self, inputs: Tensor) -> Tensor:
        return _Apply.apply(inputs, self)

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        ways_back = []
        for layer in self.layers:
            inputs, way_back = layer.run(inputs)
            ways_back.append(way_back)

        def backward(gradient: Tensor) -> Tensor:
            for way_back in reversed(ways_back):
                gradient = way_back(gradient)
            return gradient

        return inputs, backward


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, chain: Chain) -> Tensor:
        outputs, ctx.way_back = chain.run(inputs)
        return outputs.detach()  # or the node would hold its own output, and neither would be freed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.way_back(gradients[0]), None


class PackedResidual(Packed):
    def __init__(self, body: Chain) -> None:
        self._body = body

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        outputs, backward = self._body.run(inputs)
        return outputs + inputs, lambda gradient: backward(gradient) + gradient


class PackedCast(Packed):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        before = inputs.dtype
        return inputs.to(self._dtype), lambda gradient: gradient.to(before)


class PackedCentre(Packed):
    def __init__(self, layer: Centre) -> None:
        self._shift, self._scale = layer.shift, layer.scale.expand_as(layer.shift).contiguous()

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        return torch.addcmul(self._shift, inputs, self._scale), self._scale.mul


class PackedReLU(Packed):
    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        return inputs.relu(), partial(_where_positive, inputs)


def _where_positive(values: Tensor, gradient: Tensor) -> Tensor:
    return _aten.threshold_backward.default(gradient, values, 0)


class PackedFlatten(Packed):
    """Flattens images whose channels are last."""

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        pixels = inputs.permute(0, 2, 3, 1)
        return pixels.flatten(1), lambda gradient: gradient.reshape(pixels.shape).permute(0, 3, 1, 2)


class PackedPool(Packed):
    def __init__(self, pool: nn.MaxPool2d) -> None:
        self._window = _window_of(pool)

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        outputs, places = _aten.max_pool2d_with_indices.default(inputs, *self._window)
        backward = _aten.max_pool2d_with_indices_backward.default
        return outputs, lambda gradient: backward(gradient, inputs, *self._window, _ONES, False, places)


def _window_of(pool: nn.MaxPool2d) -> list[Any]:
    return [[side, side] for side in (pool.kernel_size, pool.stride, pool.padding)]


class PackedStem(Packed):
    """A padded 3x3 convolution of an image with even sides, then a pooling.

    Both run in oneDNN's own layout, since PyTorch's pooling is ten times slower on so few channels.
    """

    def __init__(self, conv: nn.Conv2d, pool: nn.MaxPool2d) -> None:
        self._weight, self._bias, self._window = conv.weight.contiguous(), conv.bias, _window_of(pool)
        # A gradient of three channels would leave most of each vector idle, so it is found for 2x2 pixels at once.
        flipped = conv.weight.flip(2, 3).transpose(0, 1)
        shifted = [F.pad(flipped, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]
        self._backward_weight = torch.stack(shifted, 1).flatten(0, 1).contiguous()

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        features = torch.mkldnn_convolution(inputs.to_mkldnn(), self._weight, self._bias, _ONES, _ONES, _ONES, 1)
        with torch.enable_grad():  # only then are the places of the maxima kept
            pooled = torch.mkldnn_max_pool2d(features.requires_grad_(), *self._window)

        @torch.no_grad()
        def backward(gradient: Tensor) -> Tensor:
            gradient = _aten.mkldnn_max_pool2d_backward(gradient.to_mkldnn(), pooled, features, *self._window)
            blocks = torch.mkldnn_convolution(gradient, self._backward_weight, None, _ONES, [2, 2], _ONES, 1)
            return F.pixel_shuffle(blocks.to_dense(), 2)

        return pooled.detach().to_dense().contiguous(memory_format=torch.channels_last), backward


class _Weighted(Packed):
    """A linear map, perhaps followed by a ReLU."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, relu: bool) -> None:
        self._relu = relu
        self._epilogue: tuple[str, list[float], str] = ("relu" if relu else "none", [], "")
        self._bias = None if layer.bias is None else layer.bias.detach()

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        outputs = self._outputs(inputs)
        if not self._relu:
            return outputs, self._transposed
        return outputs, lambda gradient: self._transposed(_where_positive(outputs, gradient))

    @abstractmethod
    def _outputs(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def _transposed(self, gradient: Tensor) -> Tensor: ...


class PackedLinear(_Weighted):
    def __init__(self, layer: nn.Linear, relu: bool) -> None:
        super().__init__(layer, relu)
        self._forward_weight = _ops._reorder_linear_weight(layer.weight, _TYPICAL_BATCH)
        self._backward_weight = _ops._reorder_linear_weight(layer.weight.t().contiguous(), _TYPICAL_BATCH)

    def _outputs(self, inputs: Tensor) -> Tensor:
        return _ops._linear_pointwise.default(inputs, self._forward_weight, self._bias, *self._epilogue)

    def _transposed(self, gradient: Tensor) -> Tensor:
        return _ops._linear_pointwise.default(gradient, self._backward_weight, None, "none", [], "")


class PackedConv(_Weighted):
    """A convolution that is prepared for inputs of the size of `example`."""

    def __init__(self, layer: nn.Conv2d, relu: bool, example: Tensor) -> None:
        super().__init__(layer, relu)
        self._block = fold_size(layer, example)
        weight, self._stride, self._padding = layer.weight, list(layer.stride), [int(pad) for pad in layer.padding]
        folded = example
        if self._block > 1:
            weight, folded, self._stride = fold(weight, self._block), fold(example, self._block), _ONES
        shape = [_TYPICAL_BATCH, *folded.shape[1:]]
        self._forward_weight = _ops._reorder_convolution_weight(weight, self._padding, self._stride, _ONES, 1, shape)
        # Rows and columns at the far edges that the stride never reaches.
        sides = zip(folded.shape[2:], self._padding, weight.shape[2:], self._stride, strict=True)
        unreached = [(side + 2 * pad - kernel) % stride for side, pad, kernel, stride in sides]
        self._by_blocks = _GradientByBlocks(layer, example) if self._block == 1 and layer.in_channels < 8 else None
        self._in_blocks = transposes_in_blocks(folded, weight, self._stride, self._padding)
        if self._in_blocks:
            weight = weight_in_blocks(weight)
        self._way_back = self._padding, unreached, _ONES if self._in_blocks else self._stride, _ONES, 1
        shape = [_TYPICAL_BATCH, *self._outputs(example).shape[1:]]
        self._backward_weight = _ops._reorder_convolution_transpose_weight(weight, *self._way_back, shape)

    def _outputs(self, inputs: Tensor) -> Tensor:
        inputs = fold(inputs, self._block) if self._block > 1 else inputs
        geometry = self._padding, self._stride, _ONES, 1
        return _ops._convolution_pointwise.default(inputs, self._forward_weight, self._bias, *geometry, *self._epilogue)

    def _transposed(self, gradient: Tensor) -> Tensor:
        if self._by_blocks:
            return self._by_blocks(gradient)
        gradient = _ops._convolution_transpose_pointwise.default(
            gradient, self._backward_weight, None, *self._way_back, "none", [], ""
        )
        if self._in_blocks:
            return blocks_to_pixels(gradient)
        return unfold(gradient, self._block) if self._block > 1 else gradient


class _GradientByBlocks:
    """The input gradient of any convolution over few channels, as a convolution that gives a block of pixels at once.

    The transposed kernel would leave most of each vector idle.
    """

    def __init__(self, layer: nn.Conv2d, example: Tensor) -> None:
        (channels, *self._size), stride, padding = example.shape[1:], layer.stride[0], int(layer.padding[0])
        self._step = math.ceil(math.sqrt(_FULL_VECTOR / channels) / stride)  # outputs from one block to the next
        self._block, kernel = stride * self._step, layer.kernel_size[0]
        # Pixel d of block i meets output step * i + t through the weight at d + padding - stride * t.
        first, last = -((kernel - 1 - padding) // stride), (self._block - 1 + padding) // stride
        at = torch.arange(self._block)[:, None] + padding - stride * torch.arange(first, last + 1)
        at = at.where((at >= 0) & (at < kernel), kernel)  # which is a zero
        weight = F.pad(layer.weight, (0, 1, 0, 1))[:, :, at][..., at].permute(1, 2, 4, 0, 3, 5).flatten(0, 2)
        outputs = layer._conv_forward(example, layer.weight, None)
        needed = [(math.ceil(side / self._block) - 1) * self._step + last + 1 for side in self._size]
        self._padding = -first, needed[1] - outputs.shape[3], -first, needed[0] - outputs.shape[2]
        self._geometry, shape = ([0, 0], [self._step] * 2, _ONES, 1), F.pad(outputs, self._padding).shape[1:]
        self._weight = _ops._reorder_convolution_weight(weight.contiguous(), *self._geometry, [_TYPICAL_BATCH, *shape])

    def __call__(self, gradient: Tensor) -> Tensor:
        padded = F.pad(gradient, self._padding)
        blocks = _ops._convolution_pointwise.default(padded, self._weight, None, *self._geometry, "none", [], "")
        return unfold(blocks, self._block)[:, :, : self._size[0], : self._size[1]]
