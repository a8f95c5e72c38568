"""Adversarial training, as in BCL (Wu and Vorobeychik, 2022)."""

import torch
from torch import Tensor

from robustbench_rl.training.defences.base import Defence, Minibatch
from robustbench_rl.training.defences.margins import gaussian_divergence, policy_hinge, q_hinge
from robustbench_rl.training.penalty import penalty


class Adversarial(Defence):
    """With an anchor, the attacked scores must keep the parent's action ahead. Without one, the paper's losses."""

    def q_loss(self, batch: Minibatch) -> Tensor:
        if batch.parent_scores is not None:
            return q_hinge(batch.parent_scores, *_overlap(batch.attacked_scores, batch.parent_scores))
        assert batch.td_target is not None
        # The TD target for the action taken, and the clean Q-values elsewhere.
        targets = batch.scores.scatter(1, batch.action[:, None], batch.td_target[:, None])
        return penalty(batch.attacked_scores - targets).sum(1).mean()

    def policy_loss(self, batch: Minibatch) -> Tensor:
        if batch.std is not None:
            return self._gaussian_loss(batch, batch.std)
        if batch.parent_scores is not None:
            return policy_hinge(batch.parent_scores, *_overlap(batch.attacked_scores, batch.parent_scores))
        assert batch.surrogate is not None
        first, second = mix(batch.attacked_scores, batch.scores, batch.action)
        return -torch.minimum(batch.surrogate(first), batch.surrogate(second)).mean()

    def _gaussian_loss(self, batch: Minibatch, std: Tensor) -> Tensor:
        if batch.parent_scores is not None:
            return gaussian_divergence(batch.attacked_scores, batch.parent_scores, std)
        assert batch.surrogate is not None
        # The attack makes the action less likely. Its mirror image stands for one that makes it more so.
        away, towards = batch.attacked_scores, 2 * batch.scores - batch.attacked_scores
        return -torch.minimum(batch.surrogate(away), batch.surrogate(towards)).mean()


def _overlap(attacked: Tensor, parent_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each attacked score's lead over that of the parent's action, and that action."""
    action = parent_scores.argmax(1)
    return attacked - attacked.gather(1, action[:, None]), action


def mix(first: Tensor, second: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The taken action's logit from `first` with the others from `second`, and the reverse."""
    taken = torch.zeros_like(first, dtype=torch.bool).scatter(1, action[:, None], True)
    return torch.where(taken, first, second), torch.where(taken, second, first)
