"""A copy of a network that is only good for finding input gradients, quickly."""

import copy
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_rl.accel import packed
from robustbench_rl.networks.layers import Centre, Residual
from robustbench_rl.networks.network import Network, channels_last
from robustbench_rl.networks.space_to_depth import Conv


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
    if convs and isinstance(dense, nn.Linear):
        layers[at], layers[at + 1] = _FlattenChannelsLast(), _for_channels_last(dense, convs[-1].out_channels)


def _for_channels_last(dense: nn.Linear, channels: int) -> nn.Linear:
    dense.weight.data = dense.weight.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1).contiguous()
    return dense


def _pack(layers: list[nn.Module], example: Tensor) -> Iterator[nn.Module]:
    """The same layers, with each stretch that can be packed as one chain."""
    for is_packed, stretch in groupby(_packed_if_known(layers, example), lambda each: isinstance(each, packed.Packed)):
        parts: list[Any] = list(stretch)
        yield from [packed.Chain(parts)] if is_packed else parts


def _packed_if_known(layers: list[nn.Module], example: Tensor) -> Iterator[packed.Packed | nn.Module]:
    """A ReLU or a pooling may be fused with the layer before it."""
    fused = False
    for layer, following in pairwise([*layers, nn.Identity()]):
        if fused:
            fused = False
        elif isinstance(layer, nn.Conv2d) and isinstance(following, nn.MaxPool2d) and _is_stem(layer, example):
            fused = True
            yield packed.PackedStem(layer, following)
        elif isinstance(layer, nn.Conv2d):
            fused = isinstance(following, nn.ReLU)
            yield packed.PackedConv(layer, fused, example)
        elif isinstance(layer, nn.Linear):
            fused = isinstance(following, nn.ReLU)
            yield packed.PackedLinear(layer, fused)
        elif isinstance(layer, Residual):
            (body,) = _pack(list(layer), example)
            assert isinstance(body, packed.Chain)
            yield packed.PackedResidual(body)
        elif isinstance(layer, nn.MaxPool2d):
            yield packed.PackedPool(layer)
        elif isinstance(layer, Centre):
            yield packed.PackedCentre(layer)
        elif isinstance(layer, _Cast):
            yield packed.PackedCast(layer.dtype)
        elif isinstance(layer, nn.ReLU):
            yield packed.PackedReLU()
        else:
            yield packed.PackedFlatten() if isinstance(layer, _FlattenChannelsLast) else layer
        example = layer(example)


def _is_stem(conv: nn.Conv2d, example: Tensor) -> bool:
    geometry = conv.kernel_size, conv.stride, conv.padding
    return conv.in_channels <= 4 and geometry == ((3, 3), (1, 1), (1, 1)) and not any(s % 2 for s in example.shape[2:])


def pack_parts(module: nn.Module) -> bool:
    """Have a frozen module on a CPU run its convolutions packed, in place. Returns whether it has any.

    The caller must check the module's outputs afterwards.
    """
    if not packed.available():
        return False
    if type(module) is Network and module.architecture.head == "plain":
        module.forward = search_copy(module, torch.float32).forward  # type: ignore[method-assign]
        return True
    layers = list(module) if type(module) is nn.Sequential else [copy.copy(module)]
    if not any(map(_is_packable_conv, layers)):
        return sum(map(pack_parts, module.children())) > 0
    for layer in layers:
        if not _is_packable_conv(layer):
            pack_parts(layer)
    module.forward = _PackedOnFirstUse(layers)
    return True


def _is_packable_conv(conv: nn.Module) -> bool:
    if not (isinstance(conv, nn.Conv2d) and type(conv) in (nn.Conv2d, Conv)):
        return False
    is_square = all(len(set(pair)) == 1 for pair in (conv.kernel_size, conv.stride, conv.padding))  # "same" is not
    return is_square and (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")


class _PackedOnFirstUse:
    """Only a call shows what size of image a user's layers get."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers, self._by_shape = layers, dict[torch.Size, nn.Module]()

    def __call__(self, images: Tensor) -> Tensor:
        if (shape := images.shape[1:]) not in self._by_shape:
            with torch.no_grad():
                layers = _ready_to_pack(self._layers, torch.zeros(1, *shape))
                self._by_shape[shape] = nn.Sequential(*_pack(layers, torch.zeros(1, *shape)))
        return self._by_shape[shape](images)


def _ready_to_pack(layers: list[nn.Module], example: Tensor) -> list[nn.Module]:
    """Each BatchNorm joins the convolution before it. A layer that no packed one equals is hidden in a Sequential."""
    found: list[nn.Module] = []
    for layer, following in pairwise([*layers, nn.Identity()]):
        kind, before = type(layer), found[-1] if found else None
        if type(layer) is nn.BatchNorm2d and isinstance(before, nn.Conv2d) and layer.running_mean is not None:
            found[-1] = nn.utils.fuse_conv_bn_eval(before, layer)
        elif kind is nn.Flatten and type(following) is nn.Linear and example.ndim == 4 and layer(example).ndim == 2:
            found.append(_FlattenChannelsLast())
            channels = example.shape[1]
        elif isinstance(layer, nn.Linear) and kind is nn.Linear and isinstance(before, _FlattenChannelsLast):
            found.append(_for_channels_last(copy.deepcopy(layer), channels))
        else:
            is_known = kind is nn.ReLU or _is_packable_conv(layer) or (kind is nn.Linear and example.ndim == 2)
            found.append(layer if is_known else nn.Sequential(layer))
        example = layer(example)
    return found
