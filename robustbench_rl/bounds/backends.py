"""Choosing what bounds a module: our rules for its layers, our rules for its traced graph, or auto_LiRPA."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor, nn

from robustbench_rl.bounds.interval import Bounds, LayerBounds, refuse_hooks
from robustbench_rl.bounds.lirpa import LirpaBounds
from robustbench_rl.bounds.traced import TracedBounds
from robustbench_rl.errors import UnsupportedError, UsageError


def own_bounds(module: nn.Module, example: Tensor) -> Bounds:
    """Raises UnsupportedError, naming the layer, where our rules do not reach."""
    with suppress(UnsupportedError):
        return LayerBounds(list(module) if type(module) is nn.Sequential else [module]).checked(module)
    return TracedBounds(module, example)


def interval_bounds(module: nn.Module, example: Tensor) -> Bounds:
    """Ours where we know the layers, else auto_LiRPA's."""
    refuse_hooks(module)
    try:
        return own_bounds(module, example)
    except UnsupportedError as ours:
        try:
            _refuse_branching(module, example)
            return LirpaBounds(module, example, "IBP")
        except UsageError as theirs:
            raise UnsupportedError(f"{ours} {theirs}") from None


def _refuse_branching(module: nn.Module, example: Tensor) -> None:
    """auto_LiRPA would bound only the branch that the example takes."""
    with warnings.catch_warnings(record=True) as caught, suppress(Exception):  # it has its own words for a failure
        warnings.simplefilter("always")
        torch.jit.trace(module, example.clone(), check_trace=False)
    if any(warning.category.__name__ == "TracerWarning" for warning in caught):
        raise UnsupportedError("auto_LiRPA cannot either, since the code looks at the values of its tensors.")
