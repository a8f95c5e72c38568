"""What attacks raise. Each gives [B]. Those for discrete actions ignore a constant added to a row of scores."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]

_TINY = 1e-12


def input_gradient(scores: Callable[[Tensor], Tensor], loss: Loss, obs: Tensor) -> Tensor:
    return scores_and_input_gradient(scores, loss, obs)[1]


def scores_and_input_gradient(scores: Callable[[Tensor], Tensor], loss: Loss, obs: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        obs = obs.detach().requires_grad_()
        found = scores(obs)
        return found.detach(), torch.autograd.grad(loss(found).sum(), obs)[0]


def log_odds_against(scores: Tensor, action: Tensor) -> Tensor:
    """log((1 - p) / p) for the probability p of `action`: a rising function of its cross-entropy.

    The gradient points the same way as the cross-entropy's, so sign steps are the same. It does
    not round to zero when the policy is very sure of itself, as the cross-entropy's does.
    """
    return _others(scores, action).logsumexp(1) - scores.gather(1, action[:, None]).squeeze(1)


@dataclass(frozen=True)
class LogOddsAgainst:
    """As a `Loss` that knows its gradient, since on a small batch autograd takes a quarter of a step's time."""

    action: Tensor

    def __call__(self, scores: Tensor) -> Tensor:
        return log_odds_against(scores, self.action)

    def gradient(self, scores: Tensor) -> Tensor:
        """What autograd gives, bit for bit."""
        others = _others(scores, self.action)
        return (others - others.logsumexp(1, keepdim=True)).exp_().scatter_(1, self.action[:, None], -1.0)


def _others(scores: Tensor, action: Tensor) -> Tensor:
    return scores.scatter(1, action[:, None], torch.finfo(scores.dtype).min)


def one_hot(action: Tensor, scores: Tensor) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, action[:, None], True)


def margin(scores: Tensor, wanted: Tensor) -> Tensor:
    """The lead of the best `wanted` [B, A] action over the best of the others."""
    floor = torch.finfo(scores.dtype).min / 2
    return scores.masked_fill(~wanted, floor).amax(1) - scores.masked_fill(wanted, floor).amax(1)


def logit_ratio(scores: Tensor, action: Tensor) -> Tensor:
    """The margin against `action` on the scale of the top three scores (DLR: Croce and Hein, 2020)."""
    lead = margin(scores, ~one_hot(action, scores))
    if scores.shape[1] < 3:
        return lead
    top = scores.topk(3).values
    return lead / _scale(top[:, 0] - top[:, 2])


def targeted_logit_ratio(scores: Tensor, target: Tensor) -> Tensor:
    """The target is held against the best other action, not the clean one: it has to win, not just overtake."""
    lead = margin(scores, one_hot(target, scores))
    if scores.shape[1] < 4:
        return lead
    top = scores.topk(4).values
    return lead / _scale(top[:, 0] - (top[:, 2] + top[:, 3]) / 2)


def expected_regret(scores: Tensor, clean: Tensor) -> Tensor:
    """How far the clean score of a sampled action is expected to fall short of the best.

    The softmax is taken on the scale of the clean scores, so that Q-values and logits fare alike.
    """
    regret = (clean.amax(1, keepdim=True) - clean).nan_to_num(posinf=0)
    scale = _scale(regret.amax(1, keepdim=True)) / 2
    return ((scores / scale).softmax(1) * regret).sum(1)


def _scale(gap: Tensor) -> Tensor:
    """1 where the gap is nothing, or infinite because actions are ruled out."""
    return gap.where(gap.isfinite() & (gap > _TINY), 1)


def squared_distance(action: Tensor, reference: Tensor) -> Tensor:
    return (action - reference).square().sum(1)


def divergence(scores: Tensor, clean: Tensor) -> Tensor:
    """KL(softmax(clean) || softmax(scores)), less a constant."""
    return -(clean.softmax(1) * scores.log_softmax(1).nan_to_num(neginf=0)).sum(1)
