"""Frozen CPU layers whose weights are laid out once for oneDNN, in place of on every call."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_rl.networks.layers import fold, fold_size

_ops: Any = torch.ops.mkldnn
_TYPICAL_BATCH = 20  # only a hint for the layout; any batch size works


def available(layer: nn.Conv2d | nn.Linear) -> bool:
    weight = layer.weight
    avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return avx and torch.backends.mkldnn.is_available() and weight.is_cpu and weight.dtype == torch.float32


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: "_Packed") -> Tensor:
        outputs = layer.outputs(inputs)
        ctx.layer = layer
        if layer.relu:
            ctx.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (slope,) = gradients
        if ctx.layer.relu:
            slope = torch.ops.aten.threshold_backward(slope, ctx.saved_tensors[0], 0)
        return ctx.layer.input_slope(slope), None


class _Packed(nn.Module):
    def __init__(self, layer: nn.Conv2d | nn.Linear, relu: bool) -> None:
        super().__init__()
        self.relu = relu
        self._epilogue: tuple[str, list[float], str] = ("relu" if relu else "none", [], "")
        self._bias = None if layer.bias is None else layer.bias.detach()

    @abstractmethod
    def outputs(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def input_slope(self, slope: Tensor) -> Tensor: ...

    def forward(self, inputs: Tensor) -> Tensor:
        return _Apply.apply(inputs, self)


class PackedLinear(_Packed):
    def __init__(self, layer: nn.Linear, relu: bool) -> None:
        super().__init__(layer, relu)
        self._forward_weight = _ops._reorder_linear_weight(layer.weight, _TYPICAL_BATCH)
        self._backward_weight = _ops._reorder_linear_weight(layer.weight.t().contiguous(), _TYPICAL_BATCH)

    def outputs(self, inputs: Tensor) -> Tensor:
        return _ops._linear_pointwise(inputs, self._forward_weight, self._bias, *self._epilogue)

    def input_slope(self, slope: Tensor) -> Tensor:
        return _ops._linear_pointwise(slope, self._backward_weight, None, "none", [], "")


class PackedConv(_Packed):
    """For one size of input, which `example` shows."""

    def __init__(self, layer: nn.Conv2d, relu: bool, example: Tensor) -> None:
        super().__init__(layer, relu)
        self._block = fold_size(layer, example)
        weight, self._stride, self._padding = layer.weight, list(layer.stride), [int(pad) for pad in layer.padding]
        if self._block > 1:
            weight, example, self._stride = fold(weight, self._block), fold(example, self._block), [1, 1]
        shape = [_TYPICAL_BATCH, *example.shape[1:]]
        self._forward_weight = _ops._reorder_convolution_weight(weight, self._padding, self._stride, [1, 1], 1, shape)
        # Rows and columns at the far edges that the stride never reaches.
        sides = zip(example.shape[2:], self._padding, weight.shape[2:], self._stride, strict=True)
        self._unreached = [(side + 2 * pad - kernel) % stride for side, pad, kernel, stride in sides]
        shape = [_TYPICAL_BATCH, *self.outputs(example).shape[1:]]
        self._backward_weight = _ops._reorder_convolution_transpose_weight(
            weight, self._padding, self._unreached, self._stride, [1, 1], 1, shape
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(fold(inputs, self._block) if self._block > 1 else inputs)

    def outputs(self, inputs: Tensor) -> Tensor:
        geometry = self._padding, self._stride, [1, 1], 1
        return _ops._convolution_pointwise(inputs, self._forward_weight, self._bias, *geometry, *self._epilogue)

    def input_slope(self, slope: Tensor) -> Tensor:
        geometry = self._padding, self._unreached, self._stride, [1, 1], 1
        return _ops._convolution_transpose_pointwise(slope, self._backward_weight, None, *geometry, "none", [], "")
