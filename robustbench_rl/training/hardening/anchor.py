"""Holding a network near its parent. This is ours, not the BCL paper's."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.networks.network import ScoreNetwork


def q_distance(q: Tensor, parent_q: Tensor) -> Tensor:
    """Between centred Q-values, so that the value of a state stays free to move."""
    difference = q - parent_q
    return (difference - difference.mean(1, keepdim=True)).square().sum(1).mean()


def policy_distance(logits: Tensor, parent_logits: Tensor) -> Tensor:
    """The KL divergence from the parent's policy."""
    return F.kl_div(logits.log_softmax(1), parent_logits.log_softmax(1), reduction="batchmean", log_target=True)


class Anchor(nn.Module):
    """A frozen copy of the parent."""

    hold: Tensor

    def __init__(self, network: ScoreNetwork) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.register_buffer("hold", torch.ones((), device=next(network.parameters()).device))

    def scores(self, obs: Tensor) -> Tensor:
        """Up to a constant for each row."""
        return self.network.decision_layers()(obs)

    def move_to(self, network: ScoreNetwork, loosen: bool) -> None:
        self.network.load_state_dict(network.state_dict())
        if loosen:
            self.hold /= 2
