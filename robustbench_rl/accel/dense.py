"""Networks on vectors, with a backward pass of their own. At their size, autograd costs more than the arithmetic."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustbench_rl.accel.packed import Backward, Chain, Packed, PackedLinear, PackedReLU, available
from robustbench_rl.networks.layers import Centre, Rearrange
from robustbench_rl.networks.recurrent import RecurrentNetwork

_aten: Any = torch.ops.aten
_sigmoid_backward = _aten.sigmoid_backward.default
_LARGE = 200 * 200  # weights, from which oneDNN's faster kernels make up for its slower calls
_UNCHANGED = (nn.Flatten, nn.Identity, nn.Dropout, Rearrange)


class _Affine(NamedTuple):
    """x @ weight + bias. A weight with one axis is a diagonal."""

    weight: Tensor
    bias: Tensor

    def then(self, other: "_Affine") -> "_Affine":
        if other.weight.ndim == 1:
            return _Affine(self.weight * other.weight, self.bias * other.weight + other.bias)
        weight = self.weight[:, None] * other.weight if self.weight.ndim == 1 else self.weight @ other.weight
        return _Affine(weight, self.bias @ other.weight + other.bias)


def _linear(weight: Tensor, bias: Tensor | None) -> _Affine:
    return _Affine(weight.double().T, weight.new_zeros(len(weight)).double() if bias is None else bias.double())


def _scaling(width: int, scale: Tensor | float, shift: Tensor | float = 0.0) -> _Affine:
    zeros = torch.zeros(width, dtype=torch.float64)
    return _Affine(zeros + scale, zeros + shift)


class _Dense(Packed):
    def __init__(self, affine: _Affine) -> None:
        weight = affine.weight.float() if affine.weight.ndim == 2 else affine.weight.float().diag()
        self.weight, self.bias, self.backward = (
            _along_longer_axis(weight),
            affine.bias.float(),
            _times(_along_longer_axis(weight.T)),
        )

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        return torch.addmm(self.bias, inputs, self.weight), self.backward


def _quickest(affine: _Affine) -> Packed:
    if affine.weight.numel() < _LARGE or not available():
        return _Dense(affine)
    layer = nn.Linear(len(affine.weight), len(affine.bias), device="meta")
    layer.load_state_dict({"weight": affine.weight.T.float().contiguous(), "bias": affine.bias.float()}, assign=True)
    return PackedLinear(layer.requires_grad_(False), relu=False)


def _along_longer_axis(weight: Tensor) -> Tensor:
    """The same matrix, stored so that a kernel's vectors are full."""
    return weight.contiguous() if weight.shape[1] >= len(weight) else weight.T.contiguous().T


def _times(weight: Tensor) -> Backward:
    return lambda gradient: gradient.mm(weight)


class _Sigmoid(Packed):
    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        outputs = inputs.sigmoid()
        return outputs, lambda gradient: _sigmoid_backward(gradient, outputs)


class _Activation(Packed):
    def __init__(self, layer: nn.Module, gradient: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
        self._layer, self._gradient, self._in_place = layer, gradient, getattr(layer, "inplace", False)

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        outputs = self._layer.forward(inputs.clone() if self._in_place else inputs)
        return outputs, partial(self._gradient, self._layer, inputs)


class _LayerNorm(Packed):
    """Without its scale and shift, which join the next affine map."""

    def __init__(self, layer: nn.LayerNorm) -> None:
        self._shape, self._eps = layer.normalized_shape, layer.eps

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        outputs, *moments = torch.native_layer_norm(inputs, self._shape, None, None, self._eps)
        backward = _aten.native_layer_norm_backward.default
        return outputs, lambda gradient: backward(gradient, inputs, self._shape, *moments, None, None, (1, 0, 0))[0]


# From a layer, its inputs x and the gradient g of its outputs, to the gradient of its inputs.
_GRADIENTS: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {
    nn.ELU: lambda layer, x, g: _aten.elu_backward.default(g, layer.alpha, 1, 1, False, x),
    nn.GELU: lambda layer, x, g: _aten.gelu_backward.default(g, x, approximate=layer.approximate),
    nn.LeakyReLU: lambda layer, x, g: _aten.leaky_relu_backward.default(g, x, layer.negative_slope, False),
    nn.Mish: lambda layer, x, g: _aten.mish_backward.default(g, x),
    nn.SiLU: lambda layer, x, g: _aten.silu_backward.default(g, x),
    nn.Softplus: lambda layer, x, g: _aten.softplus_backward.default(g, x, layer.beta, layer.threshold),
    **dict.fromkeys(
        (nn.Hardtanh, nn.ReLU6), lambda layer, x, g: _aten.hardtanh_backward.default(g, x, layer.min_val, layer.max_val)
    ),
}


def _parts_of(layer: Any, width: int) -> list[_Affine | Packed]:
    """Raises KeyError for a layer that we have no backward pass for."""
    kind = type(layer)
    if kind in _UNCHANGED:
        return []
    if kind is nn.Linear:
        return [_linear(layer.weight, layer.bias)]
    if kind is Centre:
        return [_scaling(width, layer.scale, layer.shift)]
    if kind is nn.BatchNorm1d:
        scale = (layer.running_var.double() + layer.eps).rsqrt()
        return [_scaling(width, scale, -layer.running_mean * scale), *_own_scaling(layer, width)]
    if kind is nn.LayerNorm:
        return [_LayerNorm(layer), *_own_scaling(layer, width)]
    if kind is nn.Tanh:  # tanh(x) = 2 sigmoid(2x) - 1, and a sigmoid takes a third of the time
        return [_scaling(width, 2), _Sigmoid(), _scaling(width, 2, -1)]
    if kind in (nn.ReLU, nn.Sigmoid):
        return [PackedReLU() if kind is nn.ReLU else _Sigmoid()]
    return [_Activation(layer, _GRADIENTS[kind])]


def _own_scaling(norm: Any, width: int) -> list[_Affine]:
    return [] if norm.weight is None else [_scaling(width, norm.weight, 0.0 if norm.bias is None else norm.bias)]


@torch.no_grad()
def dense_chain(layers: Iterable[nn.Module], inputs: int) -> Chain:
    """The layers with adjacent affine maps multiplied out. Raises KeyError if one has no backward pass here."""
    parts: list[_Affine | Packed] = []
    for layer in layers:
        for part in _parts_of(layer, inputs):
            inputs = len(part.bias) if isinstance(part, _Affine) else inputs
            if isinstance(part, _Affine) and parts and isinstance(before := parts[-1], _Affine):
                parts[-1] = before.then(part)
            else:
                parts.append(part)
    return Chain(_quickest(part) if isinstance(part, _Affine) else part for part in parts)


class RecurrentChains:
    """Gives the chain of a recurrent network for one memory, which stays the same throughout a search."""

    @torch.no_grad()
    def __init__(self, network: RecurrentNetwork) -> None:
        cell, embedding, output = network.lstm, network.embedding, network.output
        doubled = torch.tensor([1.0, 1.0, 2.0, 1.0]).repeat_interleave(cell.hidden_size)  # for tanh, as above
        gates = _linear(embedding.weight, embedding.bias).then(_linear(cell.weight_ih, cell.bias_ih + cell.bias_hh))
        self._gates, self._from_memory = _Dense(gates.then(_scaling(len(doubled), doubled))), cell.weight_hh.T * doubled
        self._output = _Dense(_linear(output.weight, output.bias))

    def __call__(self, memory: Tensor) -> Chain:
        last_output, cell = memory.unbind(1)
        bias = torch.addmm(self._gates.bias, last_output, self._from_memory)
        return Chain([_LSTMStep(self._gates, bias, cell), self._output])


class _LSTMStep(Packed):
    def __init__(self, gates: _Dense, bias: Tensor, cell: Tensor) -> None:
        self._gates, self._bias, self._cell = gates, bias, cell

    def run(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        gates = torch.addmm(self._bias, inputs, self._gates.weight).sigmoid_()
        admit, keep, proposal, show = gates.chunk(4, 1)
        proposal = proposal.mul(2).sub_(1)
        squashed = (keep * self._cell).addcmul_(admit, proposal).tanh_()

        def backward(gradient: Tensor) -> Tensor:
            of_cell = _aten.tanh_backward.default(gradient * show, squashed)
            of_gates = [of_cell * proposal, of_cell * self._cell, (of_cell * admit).mul_(2), gradient * squashed]
            return self._gates.backward(_sigmoid_backward(torch.cat(of_gates, 1), gates))

        return show * squashed, backward
