"""Frozen CPU layers whose weights are laid out once for oneDNN, in place of on every call."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_rl.networks.space_to_depth import fold, fold_size, unfold

_ops: Any = torch.ops.mkldnn
_TYPICAL_BATCH = 20  # only a hint for the layout; any batch size works


@cache
def available(dtype: torch.dtype = torch.float32) -> bool:
    """The one guard on the operators here, which are private to PyTorch and may be missing or change.

    They must give a small plain network's outputs and gradients. If not, callers keep the plain layers.
    """
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # elsewhere they are no faster
        return False
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        conv, linear, images = nn.Conv2d(8, 4, 3, 2, 1), nn.Linear(4 * 3 * 3, 2), torch.rand(3, 8, 6, 6)
        conv, linear, images = conv.to(dtype), linear.to(dtype), images.to(dtype).requires_grad_()
        tolerance = (1e-4, 1e-5) if dtype == torch.float32 else (3e-2, 1e-3)
        features = conv.requires_grad_(False)(images).relu()
        plain = linear.requires_grad_(False)(features.permute(0, 2, 3, 1).flatten(1))
        try:
            layers = PackedConv(conv, True, images.detach()), PackedFlatten(features), PackedLinear(linear, False)
            results = [
                (out, *torch.autograd.grad(out.square().sum(), images)) for out in (Chain(layers)(images), plain)
            ]
            return all(torch.allclose(ours, theirs, *tolerance) for ours, theirs in zip(*results, strict=True))
        except (AttributeError, RuntimeError, TypeError):
            return False


class Packed(ABC):
    """A linear map and its transpose, perhaps followed by a ReLU."""

    relu = False

    @abstractmethod
    def outputs(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def input_gradient(self, gradient: Tensor) -> Tensor: ...


class Chain(nn.Module):
    """Packed layers as one node of the graph. On small batches, autograd's nodes cost as much as their arithmetic."""

    def __init__(self, layers: Iterable[Packed]) -> None:
        super().__init__()
        self.layers = tuple(layers)

    def forward(self, inputs: Tensor) -> Tensor:
        return _Apply.apply(inputs, self.layers)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, layers: tuple[Packed, ...]) -> Tensor:
        rectified = []
        for layer in layers:
            values = layer.outputs(values)
            rectified.append(values if layer.relu else None)
        ctx.layers = layers
        ctx.save_for_backward(*rectified)
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,) = gradients
        for layer, rectified in zip(ctx.layers[::-1], ctx.saved_tensors[::-1], strict=True):
            if rectified is not None:
                gradient = torch.ops.aten.threshold_backward.default(gradient, rectified, 0)
            gradient = layer.input_gradient(gradient)
        return gradient, None


class PackedFlatten(Packed):
    """Channels last, for images shaped like `example`."""

    def __init__(self, example: Tensor) -> None:
        self._shape = example.permute(0, 2, 3, 1).shape[1:]

    def outputs(self, inputs: Tensor) -> Tensor:
        return inputs.permute(0, 2, 3, 1).flatten(1)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.view(-1, *self._shape).permute(0, 3, 1, 2)


class _Weighted(Packed):
    def __init__(self, layer: nn.Conv2d | nn.Linear, relu: bool) -> None:
        self.relu = relu
        self._epilogue: tuple[str, list[float], str] = ("relu" if relu else "none", [], "")
        self._bias = None if layer.bias is None else layer.bias.detach()


class PackedLinear(_Weighted):
    def __init__(self, layer: nn.Linear, relu: bool) -> None:
        super().__init__(layer, relu)
        self._forward_weight = _ops._reorder_linear_weight(layer.weight, _TYPICAL_BATCH)
        self._backward_weight = _ops._reorder_linear_weight(layer.weight.t().contiguous(), _TYPICAL_BATCH)

    def outputs(self, inputs: Tensor) -> Tensor:
        return _ops._linear_pointwise.default(inputs, self._forward_weight, self._bias, *self._epilogue)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        return _ops._linear_pointwise.default(gradient, self._backward_weight, None, "none", [], "")


class PackedConv(_Weighted):
    """For one size of input, which `example` shows."""

    def __init__(self, layer: nn.Conv2d, relu: bool, example: Tensor) -> None:
        super().__init__(layer, relu)
        self._block = fold_size(layer, example)
        weight, self._stride, self._padding = layer.weight, list(layer.stride), [int(pad) for pad in layer.padding]
        folded = example
        if self._block > 1:
            weight, folded, self._stride = fold(weight, self._block), fold(example, self._block), [1, 1]
        shape = [_TYPICAL_BATCH, *folded.shape[1:]]
        self._forward_weight = _ops._reorder_convolution_weight(weight, self._padding, self._stride, [1, 1], 1, shape)
        # Rows and columns at the far edges that the stride never reaches.
        sides = zip(folded.shape[2:], self._padding, weight.shape[2:], self._stride, strict=True)
        self._unreached = [(side + 2 * pad - kernel) % stride for side, pad, kernel, stride in sides]
        shape = [_TYPICAL_BATCH, *self.outputs(example).shape[1:]]
        self._backward_weight = _ops._reorder_convolution_transpose_weight(
            weight, self._padding, self._unreached, self._stride, [1, 1], 1, shape
        )

    def outputs(self, inputs: Tensor) -> Tensor:
        inputs = fold(inputs, self._block) if self._block > 1 else inputs
        geometry = self._padding, self._stride, [1, 1], 1
        return _ops._convolution_pointwise.default(inputs, self._forward_weight, self._bias, *geometry, *self._epilogue)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        geometry = self._padding, self._unreached, self._stride, [1, 1], 1
        gradient = _ops._convolution_transpose_pointwise(
            gradient, self._backward_weight, None, *geometry, "none", [], ""
        )
        return unfold(gradient, self._block) if self._block > 1 else gradient
