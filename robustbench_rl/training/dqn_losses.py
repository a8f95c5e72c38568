"""DQN's losses: the standard one, and the robust ones of BCL (Wu and Vorobeychik, 2022)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustbench_rl.bounds.interval import box, gap_bounds, score_bounds
from robustbench_rl.networks.network import Network
from robustbench_rl.training.adversary import adversarial_examples
from robustbench_rl.training.settings import Settings


class QBatch(NamedTuple):
    network: Network
    target_network: nn.Module
    obs: Tensor
    q: Tensor  # [B, A], with its graph
    action: Tensor  # [B]
    td_target: Tensor  # [B]


def penalty(error: Tensor) -> Tensor:
    """Squared for small errors, absolute for large ones."""
    return torch.minimum(error.square(), error.abs())


def td_loss(q: Tensor, action: Tensor, td_target: Tensor) -> Tensor:
    return penalty(q.gather(1, action[:, None]).squeeze(1) - td_target).mean()


def adversarial_q_loss(attacked_q: Tensor, q: Tensor, action: Tensor, td_target: Tensor) -> Tensor:
    """Pull attacked Q-values to the TD target for the action taken, and to the clean ones elsewhere."""
    targets = q.scatter(1, action[:, None], td_target[:, None])
    return penalty(attacked_q - targets).sum(1).mean()


def interval_q_loss(q: Tensor, overlap: Tensor, action: Tensor) -> Tensor:
    """Penalise worse actions that may come within half their clean gap of the taken action.

    RADIAL-DQN (Oikarinen et al., 2021). `overlap[b, y]` bounds Q(y) - Q(action) from above.
    """
    gap = (q.gather(1, action[:, None]) - q).detach().clamp(min=0)
    return (gap * (overlap + gap / 2).clamp(min=0)).sum(1).mean()


def _adversarial(batch: QBatch, eps: Tensor | float, settings: Settings, generator: torch.Generator) -> Tensor:
    values, greedy = batch.target_network(batch.obs), batch.q.argmax(1)
    attacked = adversarial_examples(batch.network, batch.obs, eps, values, greedy, settings, generator)
    return adversarial_q_loss(batch.network(attacked), batch.q, batch.action, batch.td_target)


def _radial(batch: QBatch, eps: Tensor | float, settings: Settings, generator: torch.Generator) -> Tensor:
    layers, region = batch.network.decision_layers(), box(batch.obs, eps)
    if settings.bounds == "margin":
        overlap = gap_bounds(layers, region).upper.take_along_dim(batch.action[:, None, None], 2).squeeze(2)
    else:
        bounds = score_bounds(layers, region)
        overlap = bounds.upper - bounds.lower.gather(1, batch.action[:, None])
    return interval_q_loss(batch.q, overlap, batch.action)


ROBUST_LOSSES: dict[str, Callable[[QBatch, Tensor | float, Settings, torch.Generator], Tensor]] = {
    "at": _adversarial,
    "radial": _radial,
}
