"""APGD (Croce and Hein, 2020, Algorithm 1) with its three losses, and MinBest and MinQ on the same optimiser."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_rl.attacks.restarts import RestartedAttack
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.spaces.base import Loss
from robustbench_rl.spaces.losses import LogOddsAgainst, margin
from robustbench_rl.threats.base import Ball, per_row

ALPHA = 0.75  # share of each move that follows the gradient; the rest repeats the move before
RHO = 0.75  # share of the steps between two checkpoints that must raise the loss
MAX_TARGETS = 9
_TINY = 1e-12


class Iterate(NamedTuple):
    """A point for each row, and what was found there."""

    point: Tensor
    gradient: Tensor
    loss: Tensor
    flipped: Tensor  # whether it changes the action

    def replaced(self, rows: Tensor, by: "Iterate") -> "Iterate":
        return Iterate(*(new.where(per_row(rows, new), old) for old, new in zip(self, by, strict=True)))


def apgd(victim: Victim, loss: Loss, ball: Ball, start: Tensor, steps: int) -> Tensor:
    """The point of highest loss that was met, among those that change the action if there are any."""

    def visit(point: Tensor) -> Iterate:
        scores, gradient = victim.scores_and_gradient(point, loss)
        return Iterate(point, gradient, loss(scores), scores.argmax(1) != victim.action)

    previous = current = best = answer = visit(ball.project(start))
    step_size, progress, windows = 2 * ball.radius, ProgressCheck(best.loss), checkpoints(steps)
    for step in range(1, steps + 1):
        point = ball.steepest_step(current.point, current.gradient, step_size)
        if step > 1:
            point = ball.project(with_momentum(point, current.point, previous.point))
        previous, current = current, visit(point)

        progress.count(current.loss > previous.loss)
        best = best.replaced(current.loss > best.loss, by=current)
        answer = answer.replaced(is_better_answer(current, answer), by=current)

        if step in windows:
            stalled = progress.stalled(windows[step], best.loss)
            step_size = (step_size / 2).where(per_row(stalled, step_size), step_size)
            # As in the authors' code, the next rise is counted from the last loss, not from the best.
            current = current.replaced(stalled, by=best._replace(loss=current.loss))
    return answer.point


def with_momentum(ahead: Tensor, current: Tensor, previous: Tensor) -> Tensor:
    return current + ALPHA * (ahead - current) + (1 - ALPHA) * (current - previous)


def is_better_answer(new: Iterate, old: Iterate) -> Tensor:
    return (new.flipped & ~old.flipped) | ((new.flipped == old.flipped) & (new.loss > old.loss))


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which the step size may halve, each with its distance from the one before."""
    window, shrink, least = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    found, at = {}, window
    while at < steps:
        found[at] = window
        window = max(window - shrink, least)
        at += window
    return found


class ProgressCheck:
    """The paper's two conditions for halving the step size at a checkpoint."""

    def __init__(self, first_loss: Tensor) -> None:
        self._rises, self._best_loss = torch.zeros_like(first_loss), first_loss
        self._halved = torch.ones_like(first_loss, dtype=torch.bool)

    def count(self, rose: Tensor) -> None:
        self._rises += rose

    def stalled(self, window: int, best_loss: Tensor) -> Tensor:
        oscillates = self._rises <= RHO * window
        no_better = ~self._halved & (best_loss <= self._best_loss)
        self._rises, self._best_loss, self._halved = torch.zeros_like(best_loss), best_loss, oscillates | no_better
        return self._halved


# From the victim and the number of each row's start, to its loss.
Goal = Callable[[Victim, Tensor], Loss]


def against_action(victim: Victim, start_number: Tensor) -> Loss:
    return LogOddsAgainst(victim.action)


def by_margin(victim: Victim, start_number: Tensor) -> Loss:
    return partial(logit_ratio, action=victim.action)


def by_regret(victim: Victim, start_number: Tensor) -> Loss:
    return partial(expected_regret, clean=victim.clean_scores)


def to_target(victim: Victim, start_number: Tensor) -> Loss:
    """Successive starts aim at the rivals that are closest to winning."""
    rivals = torch.sort(victim.clean_scores, dim=1, descending=True, stable=True).indices[:, 1:]
    target = rivals.gather(1, start_number[:, None] % _target_count(victim)).squeeze(1)
    return partial(targeted_logit_ratio, target=target)


def _target_count(victim: Victim) -> int:
    return min(victim.clean_scores.shape[1] - 1, MAX_TARGETS)


@dataclass(kw_only=True)
class APGD(RestartedAttack):
    goal: Goal
    steps: int = 30
    clean_start: bool = False
    spaces = ("discrete",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cost *= MAX_TARGETS**0.5 if self.goal is to_target else 1

    def start_count(self, victim: Victim) -> int:
        return self.restarts * (_target_count(victim) if self.goal is to_target else 1)

    def search(self, victim: Victim, ball: Ball, start: Tensor, start_number: Tensor) -> Tensor:
        return apgd(victim, self.goal(victim, start_number), ball, start, self.steps)


def one_hot(action: Tensor, scores: Tensor) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, action[:, None], True)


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
    """A gap to divide by. It is 1 where the gap is zero, or is infinite because actions are ruled out."""
    return gap.where(gap.isfinite() & (gap > _TINY), 1)


APGD_CE, APGD_MARGIN = APGD(goal=against_action), APGD(goal=by_margin)
APGD_T = APGD(goal=to_target, by_score=True)
MIN_BEST = APGD(goal=against_action, clean_start=True)
MIN_Q = APGD(goal=by_regret, clean_start=True, by_score=True)
