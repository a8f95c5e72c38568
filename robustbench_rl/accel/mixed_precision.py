"""Updates in bfloat16. The weights, the scores, the values and the losses stay in float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.networks.network import Network
from robustbench_rl.networks.space_to_depth import (
    blocks_to_pixels,
    fold,
    fold_size,
    transposes_in_blocks,
    unfold,
    weight_in_blocks,
)

Layer = nn.Conv2d | nn.Linear
# From the gradient before a layer's ReLU to those of its weight, its bias and, if asked for, its inputs.
Backward = Callable[[Tensor, bool], tuple[Tensor, Tensor, Any]]

_aten: Any = torch.ops.aten
_ONES, _ZEROS = [1, 1], [0, 0]


@contextmanager
def in_bfloat16(owner: nn.Module) -> Iterator[None]:
    """Run every Network within `owner` in bfloat16, on a CPU. The loss must need neither bounds nor attacks."""
    networks = [each for each in owner.modules() if isinstance(each, Network)]
    streams = [stream for network in networks for stream in (network.head, network.value) if stream is not None]
    with ExitStack() as stack:
        for network in networks:
            if network.architecture.convs and not network.architecture.impala:
                stack.callback(setattr, network, "trunk", network.trunk)
                layers = [layer for layer in network.trunk if isinstance(layer, Layer)]
                network.trunk = nn.Sequential(*network.input_layers(), FusedTrunk(layers))
        for stream in streams:
            stack.enter_context(stream[-1].register_forward_hook(_again_in_float32))
        # In PyTorch 2.6, a weight that was cached under no_grad gets no gradient afterwards.
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            yield


def _again_in_float32(layer: Any, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    """A hook that computes a last layer again in float32, since bfloat16 cannot hold small gaps between scores."""
    with torch.autocast("cpu", enabled=False):
        return F.linear(inputs[0].float(), layer.weight, layer.bias)


class FusedTrunk(nn.Module):
    """Unpadded convolutions in bfloat16, with the parameters of `layers`. The input images get no gradient."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, images: Tensor) -> Tensor:
        parameters = (each for layer in self.layers for each in (layer.weight, layer.bias))
        return _FusedLayers.apply(images, self.layers, *parameters)


class _FusedLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, layers: Sequence[Layer], *_: Tensor) -> Tensor:
        values, ctx.steps = images.bfloat16(), []
        for layer in layers:
            values, backward = _convolve(layer, values) if isinstance(layer, nn.Conv2d) else _dense(layer, values)
            ctx.steps.append((values.relu_(), backward))
        return values.flatten(1).detach()  # or the node would hold its own output, and neither would be freed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, found = gradients[0], list[Tensor]()
        while ctx.steps:
            outputs, backward = ctx.steps.pop()
            if gradient.ndim < outputs.ndim:
                gradient = gradient.reshape(outputs.shape).contiguous(memory_format=torch.channels_last)
            gradient = _aten.threshold_backward.default(gradient, outputs, 0)
            of_weight, of_bias, gradient = backward(gradient, bool(ctx.steps))
            found = [of_weight.float(), of_bias.float(), *found]
        return None, None, *found


def _dense(layer: nn.Linear, inputs: Tensor) -> tuple[Tensor, Backward]:
    inputs, weight = inputs.flatten(1), layer.weight.bfloat16()

    def backward(gradient: Tensor, to_inputs: bool) -> tuple[Tensor, Tensor, Any]:
        return gradient.T @ inputs, gradient.sum(0), gradient @ weight if to_inputs else None

    return torch.addmm(layer.bias.bfloat16(), inputs, weight.T), backward


def _convolve(layer: nn.Conv2d, images: Tensor) -> tuple[Tensor, Backward]:
    assert layer.bias is not None
    weight, stride = layer.weight.bfloat16(), list(layer.stride)
    if (block := fold_size(layer, images)) > 1:
        images, weight, stride = fold(images, block), fold(weight, block), _ONES
    in_blocks = transposes_in_blocks(images, weight, stride, _ZEROS)

    def backward(gradient: Tensor, to_inputs: bool) -> tuple[Tensor, Tensor, Any]:
        geometry = [len(weight)], stride, _ZEROS, _ONES, False, _ZEROS, 1
        wanted = [to_inputs and not in_blocks, True, True]
        of_images, of_weight, of_bias = _aten.convolution_backward.default(gradient, images, weight, *geometry, wanted)
        if to_inputs and in_blocks:
            by_blocks = weight_in_blocks(weight).contiguous(memory_format=torch.channels_last)
            of_images = blocks_to_pixels(torch.conv_transpose2d(gradient, by_blocks))
        if block > 1:
            return unfold(of_weight, block), of_bias, unfold(of_images, block) if to_inputs else None
        return of_weight, of_bias, of_images

    return torch.conv2d(images, weight, layer.bias.bfloat16(), stride), backward
