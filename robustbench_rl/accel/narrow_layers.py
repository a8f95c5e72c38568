"""Keeping whole batches for a policy that has few inputs.

In the backward pass of a dense layer with 5 to 11 inputs, MKL may round a row by its place in the batch. The probe of
batch sizes would then leave the search with single rows. With the weight stored by columns, another kernel runs.
"""

from functools import partial

import torch.nn.functional as F
from torch import nn

_NARROW = range(5, 12)


def narrow_layers(module: nn.Module) -> list[nn.Linear]:
    """Not those whose outputs are as few, for which the forward pass would get the fault, nor any with a hook."""
    return [
        layer
        for layer in module.modules()
        if type(layer) is nn.Linear
        and layer.in_features in _NARROW
        and layer.out_features not in _NARROW
        and not (layer._forward_pre_hooks or "forward" in vars(layer))
    ]


def store_by_columns(module: nn.Module) -> None:
    """For a frozen module. Its `weight`s stay as they are, since its own code may take views of them."""
    for layer in narrow_layers(module):
        by_columns = layer.weight.T.contiguous().T
        layer.forward = partial(F.linear, weight=by_columns, bias=layer.bias)  # type: ignore[method-assign]
