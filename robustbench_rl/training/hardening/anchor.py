"""Holding a network near its parent. This is ours, not the BCL paper's."""

import copy

import torch
from torch import Tensor, nn

from robustbench_rl.networks.network import ScoreNetwork


def q_distance(q: Tensor, parent_q: Tensor) -> Tensor:
    """The squared distance between centred Q-values, which leaves the value of a state free to move."""
    difference = q - parent_q
    return (difference - difference.mean(1, keepdim=True)).square().sum(1).mean()


class Anchor(nn.Module):
    """A frozen copy of the parent."""

    hold: Tensor
    gap_scale: Tensor

    def __init__(self, network: ScoreNetwork, gap_scale: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        device = next(network.parameters()).device
        self.register_buffer("hold", torch.ones((), device=device))
        self.register_buffer("gap_scale", torch.tensor(float(gap_scale), device=device))

    def scores(self, obs: Tensor) -> Tensor:
        """The parent's scores, up to a constant for each row."""
        return self.gap_scale * self.network.decision_scores(obs)

    def move_to(self, network: ScoreNetwork, loosen: bool) -> None:
        self.network.load_state_dict(network.state_dict())
        self.gap_scale.fill_(1)  # this network's gaps have grown already
        if loosen:
            self.hold /= 2
