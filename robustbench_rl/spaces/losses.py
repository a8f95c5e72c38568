"""Losses on scores [B, A] that several attacks and defences share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_LOWEST = float(np.finfo(np.float32).min)


def log_odds_against(scores: Tensor, action: Tensor) -> Tensor:
    """log((1 - p) / p) for the probability p of `action`: a rising function of its cross-entropy.

    The gradient points the same way as the cross-entropy's, so sign steps are the same. It does
    not round to zero when the policy is very sure of itself, as the cross-entropy's does.
    """
    return _others(scores, action).logsumexp(1) - scores.gather(1, action[:, None]).squeeze(1)


class KnownLoss:
    """A loss that knows its gradient. On a small batch, autograd takes a quarter of a step."""

    def __call__(self, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def gradient(self, scores: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Along(KnownLoss):
    """How far the scores reach in a direction [B, A]."""

    direction: Tensor

    def __call__(self, scores: Tensor) -> Tensor:
        return (scores * self.direction).sum(1)

    def gradient(self, scores: Tensor) -> Tensor:
        return self.direction


@dataclass(frozen=True)
class LogOddsAgainst(KnownLoss):
    action: Tensor

    def __call__(self, scores: Tensor) -> Tensor:
        return log_odds_against(scores, self.action)

    def gradient(self, scores: Tensor) -> Tensor:
        """What autograd gives, bit for bit."""
        others = _others(scores, self.action)
        return (others - others.logsumexp(1, keepdim=True)).exp_().scatter_(1, self.action[:, None], -1.0)


def _others(scores: Tensor, action: Tensor) -> Tensor:
    return scores.scatter(1, action[:, None], _LOWEST)


def margin(scores: Tensor, wanted: Tensor) -> Tensor:
    """The lead of the best `wanted` [B, A] action over the best of the others."""
    return scores.masked_fill(~wanted, _LOWEST / 2).amax(1) - scores.masked_fill(wanted, _LOWEST / 2).amax(1)


def squared_distance(action: Tensor, reference: Tensor) -> Tensor:
    return (action - reference).square().sum(1)


def gaussian_divergence(mean: Tensor, other: Tensor, std: Tensor) -> Tensor:
    """KL between Gaussians of one deviation. It takes the hinge's place with box actions, which have no gaps."""
    return ((mean - other) / std).square().sum(1).mean() / 2
