"""A copy of a network that is only good for finding input gradients, quickly."""

import copy
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from robustbench_rl.accel import packed
from robustbench_rl.networks.layers import Residual
from robustbench_rl.networks.network import Network, channels_last


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, values: Tensor) -> Tensor:
        return values.to(self.dtype)


class _FlattenChannelsLast(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1).flatten(1)


def search_copy(network: Network, dtype: torch.dtype) -> nn.Sequential:
    """The decision layers, frozen, with all but the first and last computing in `dtype`.

    bfloat16 cannot hold the small gaps between scores, so the last layer stays in float32.
    """
    frozen = copy.deepcopy(network.decision_layers()).requires_grad_(False)
    channels_last(frozen)
    _flatten_without_copying(frozen)
    layers, first = list(frozen), len(network.input_layers())
    if dtype != torch.float32:
        middle = [layer.to(dtype) for layer in layers[first:-1]]
        layers = [*layers[:first], _Cast(dtype), *middle, _Cast(torch.float32), layers[-1]]
    if next(frozen.parameters()).is_cpu and packed.available(dtype):
        layers = list(_pack(layers, torch.zeros(1, *network.architecture.obs_shape)))
    return nn.Sequential(*layers)


def _flatten_without_copying(layers: nn.Sequential) -> None:
    """Reorder the first dense layer's columns to match features that lie channels last."""
    convs = [layer for layer in layers.modules() if isinstance(layer, nn.Conv2d)]
    at = next(index for index, layer in enumerate(layers) if isinstance(layer, nn.Flatten))
    dense = layers[at + 1]
    if not (convs and isinstance(dense, nn.Linear)):
        return
    columns = dense.weight.unflatten(1, (convs[-1].out_channels, -1))
    dense.weight.data = columns.transpose(1, 2).flatten(1).contiguous()
    layers[at] = _FlattenChannelsLast()


def _pack(layers: list[nn.Module], example: Tensor) -> Iterator[nn.Module]:
    """The same layers, packed and chained, each with the ReLU that follows it."""
    chain, fused = list[packed.Packed](), False
    for layer, following in pairwise([*layers, nn.Identity()]):
        if fused:
            fused = False
        elif isinstance(layer, nn.Conv2d | nn.Linear):
            fused = isinstance(following, nn.ReLU)
            if isinstance(layer, nn.Linear):
                chain.append(packed.PackedLinear(layer, fused))
            else:
                chain.append(packed.PackedConv(layer, fused, example))
        elif isinstance(layer, _FlattenChannelsLast) and chain:
            chain.append(packed.PackedFlatten(example))
        else:
            if chain:
                yield packed.Chain(chain)
                chain = []
            yield Residual(*_pack(list(layer), example)) if isinstance(layer, Residual) else layer
        example = layer(example)
    if chain:
        yield packed.Chain(chain)
