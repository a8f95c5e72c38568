"""The seam between learners and robust losses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Minibatch:
    """What a defence may know and ask, for B steps of play."""

    network: Callable[[Tensor], Tensor]
    """The network in training: observations to scores [B, A]."""
    obs: Tensor
    """[B, ...]; in [0, 1] unless eps has another unit."""
    action: Tensor
    """[B], the action that was taken. [B, A] if `std` is given."""
    eps: float
    """Where the ramp stands, on the scale of `obs`."""
    generator: torch.Generator
    """The source of all random numbers, so that a seed repeats a run."""
    _scores: Callable[[], Tensor]
    _bound: Callable[["Minibatch"], Tensor]
    _attack: Callable[["Minibatch"], Tensor] | None = None
    parent_scores: Tensor | None = None
    """[B, A], the frozen parent's scores. None without an anchor."""
    td_target: Tensor | None = None
    """[B], in Q-learning: the target for the Q-value of `action`."""
    surrogate: Callable[[Tensor], Tensor] | None = None
    """In PPO: the clipped surrogate [B] that some scores [B, A] would earn. Higher is better."""
    std: Tensor | None = None
    """With box actions: [A], the deviation of the Gaussian policy. Scores are then its mean."""
    _bound_scores: Callable[["Minibatch"], tuple[Tensor, Tensor]] | None = None

    @cached_property
    def scores(self) -> Tensor:
        """[B, A], the Q-values or logits on `obs`, with their gradients."""
        return self._scores()

    @cached_property
    def attacked_scores(self) -> Tensor:
        """[B, A], with gradients: the scores under the attack that the `inner_*` settings describe."""
        assert self._attack
        return self.network(self._attack(self))

    @cached_property
    def gap_bounds(self) -> Tensor:
        """[B, A, A], with gradients: the most that score[i] - score[j] can be within `eps` of `obs`."""
        return self._bound(self)

    @cached_property
    def score_bounds(self) -> tuple[Tensor, Tensor]:
        """With box actions: the least and the most [B, A] that the mean can be within `eps`, with gradients."""
        assert self._bound_scores
        return self._bound_scores(self)


class Defence:
    """A robust loss. Training lowers kappa x the standard loss + (1 - kappa) x this one.

    Define `loss` to serve every learner, or `q_loss` for DQN and IQN and `policy_loss` for PPO and RND-PPO.
    """

    def loss(self, batch: Minibatch) -> Tensor:
        """One number to lower."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch)")

    def q_loss(self, batch: Minibatch) -> Tensor:
        return self.loss(batch)

    def policy_loss(self, batch: Minibatch) -> Tensor:
        return self.loss(batch)

    def farthest(self, batch: Minibatch) -> Tensor:
        """With box actions: [B, A], the mean that an attacker can cause. eps rises only while that is near."""
        return batch.attacked_scores

    def reachable(self, batch: Minibatch) -> Tensor:
        """[B, A], True for the actions that an attacker can cause. eps rises only while those cost little."""
        return F.one_hot(batch.attacked_scores.argmax(1), batch.scores.shape[1]).bool()
