"""Bounds on the gaps between a network's scores, for a loss to lower."""

import torch
from torch import Tensor

from robustbench_rl.bounds.backends import interval_bounds
from robustbench_rl.bounds.interval import Bounds, Interval, LayerBounds, gaps_between
from robustbench_rl.networks.network import Network, ScoreNetwork
from robustbench_rl.threat_model import ThreatModel


class TrainingBounds:
    def __init__(self, network: ScoreNetwork, threat: ThreatModel, margins: bool, clip_box: bool) -> None:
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
        network, bounds = self._network, self._bounds
        if self._clip_box:
            region = Interval.enclosing(self._threat.ball(obs, radius))
        elif first_layer is not None and isinstance(network, Network):
            # An unclipped box is centred on `obs`, so the first layer's bounds cost nothing.
            region = Interval.around(first_layer, radius * network.first_layer_gain())
            bounds = LayerBounds(list(network.decision_layers())[network.first_layer_end :])
        else:
            region = Interval.around(obs, radius)
        return bounds, region
