"""Training on interval bounds: RADIAL (Oikarinen et al., 2021)."""

import torch
from torch import Tensor

from robustbench_rl.spaces.losses import gaussian_divergence
from robustbench_rl.training.defences.base import Defence, Minibatch
from robustbench_rl.training.defences.losses import gaps_to, policy_hinge, q_hinge


class Radial(Defence):
    """With an anchor, the action and its gaps are the parent's.

    Without one they are the network's own, as in the paper, and it may invent large gaps for a single action.
    """

    def q_loss(self, batch: Minibatch) -> Tensor:
        q, action = batch.scores, batch.action
        if batch.parent_scores is not None:
            q, action = batch.parent_scores, batch.parent_scores.argmax(1)
        return q_hinge(q, gaps_to(batch.gap_bounds, action), action)

    def policy_loss(self, batch: Minibatch) -> Tensor:
        if batch.parent_scores is not None:
            action = batch.parent_scores.argmax(1)
            return policy_hinge(batch.parent_scores, gaps_to(batch.gap_bounds, action), action)
        assert batch.surrogate is not None
        # Logits relative to the taken action's, where that action is least and most likely.
        highest = gaps_to(batch.gap_bounds, batch.action)
        lowest = -gaps_to(batch.gap_bounds.transpose(1, 2), batch.action)
        return -torch.minimum(batch.surrogate(lowest), batch.surrogate(highest)).mean()

    def gaussian_loss(self, batch: Minibatch) -> Tensor:
        assert batch.std is not None
        if batch.parent_scores is not None:
            return gaussian_divergence(far_end(batch, batch.parent_scores), batch.parent_scores, batch.std)
        assert batch.surrogate is not None
        least_likely, most_likely = far_end(batch, batch.action), batch.action.clamp(*batch.score_bounds)
        return -torch.minimum(batch.surrogate(least_likely), batch.surrogate(most_likely)).mean()

    def farthest(self, batch: Minibatch) -> Tensor:
        return far_end(batch, batch.scores)

    def reachable(self, batch: Minibatch) -> Tensor:
        return (batch.gap_bounds >= 0).all(2)


def far_end(batch: Minibatch, point: Tensor) -> Tensor:
    lower, upper = batch.score_bounds
    return lower.where(point - lower > upper - point, upper)
