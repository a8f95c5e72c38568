"""Choosing what bounds a module (our own rules, or auto_LiRPA), and the bounds that a loss is taken on."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor, nn

from robustbench_rl.bounds.interval import Bounds, Interval, LayerBounds, gaps_between, refuse_hooks
from robustbench_rl.bounds.lirpa import LirpaBounds
from robustbench_rl.bounds.traced import TracedBounds
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.networks.network import Network, ScoreNetwork
from robustbench_rl.threats.base import Norm
from robustbench_rl.threats.l2 import L2


def builtin_bounds(module: nn.Module, example: Tensor) -> Bounds:
    """Raises UnsupportedError, naming the layer, where our rules do not reach."""
    with suppress(UnsupportedError):
        return LayerBounds(list(module) if type(module) is nn.Sequential else [module]).checked(module)
    return TracedBounds(module, example)


def interval_bounds(module: nn.Module, example: Tensor) -> Bounds:
    """Our own bounds if we have a rule for every layer, and otherwise auto_LiRPA's."""
    refuse_hooks(module)
    try:
        return builtin_bounds(module, example)
    except UnsupportedError as ours:
        try:
            _refuse_branching(module, example)
            return LirpaBounds(module, example, "IBP")
        except UsageError as theirs:
            raise UnsupportedError(f"{ours} {theirs}") from None


def _refuse_branching(module: nn.Module, example: Tensor) -> None:
    """Refuse a module that branches on its input, since auto_LiRPA would bound only the example's branch."""
    with warnings.catch_warnings(record=True) as caught, suppress(Exception):  # it has its own words for a failure
        warnings.simplefilter("always")
        torch.jit.trace(module, example.clone(), check_trace=False)
    if any(warning.category.__name__ == "TracerWarning" for warning in caught):
        raise UnsupportedError("auto_LiRPA cannot either, since the code looks at the values of its tensors.")


class TrainingBounds:
    def __init__(self, network: ScoreNetwork, threat: Norm, margins: bool, clip_box: bool) -> None:
        """With `margins` each gap is bounded through the last layer. Otherwise each score is, on its own."""
        self._network, self._threat, self._margins, self._clip_box = network, threat, margins, clip_box
        example = torch.rand(2, *network.architecture.obs_shape, generator=torch.Generator().manual_seed(0))
        self._bounds = interval_bounds(network.decision_layers(), example.to(next(network.parameters()).device))

    def gaps(self, obs: Tensor, radius: Tensor | float, first_layer: Tensor | None) -> Tensor:
        """[B, A, A]: the most that score[i] - score[j] can be. `first_layer` is that layer's output on `obs`."""
        bounds, region = self._start(obs, radius, first_layer)
        return (bounds.gaps(region) if self._margins else gaps_between(bounds.scores(region))).upper

    def scores(self, obs: Tensor, radius: Tensor | float, first_layer: Tensor | None) -> Interval:
        bounds, region = self._start(obs, radius, first_layer)
        return bounds.scores(region)

    def _start(self, obs: Tensor, radius: Tensor | float, first_layer: Tensor | None) -> tuple[Bounds, Interval]:
        network, bounds, is_round = self._network, self._bounds, isinstance(self._threat, L2)
        if self._clip_box or (is_round and first_layer is None):
            region = Interval.enclosing(self._threat.ball(obs, radius))
        elif first_layer is not None and isinstance(network, Network):
            # An unclipped box is centred on `obs`, so the first layer's bounds cost nothing.
            region = Interval.around(first_layer, radius * network.first_layer_gain(euclidean=is_round))
            bounds = LayerBounds(list(network.decision_layers())[network.first_layer_end :])
        else:
            region = Interval.around(obs, radius)
        return bounds, region
