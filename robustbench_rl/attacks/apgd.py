"""APGD (Croce and Hein, 2020) with its three losses, and MinBest and MinQ on the same optimiser."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks import losses
from robustbench_rl.attacks.ascent import Loss, limits, per_row
from robustbench_rl.attacks.base import Attack, Victim
from robustbench_rl.attacks.restarts import any_other_action, best_of_restarts, lowest_scored_action

_NEW_SHARE = 0.75  # of each move; the rest repeats the move before
_RISING_SHARE = 0.75
MAX_TARGETS = 9


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which the step size may halve, each with its distance from the one before."""
    gap, shrink, least = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    found, at = {}, gap
    while at < steps:
        found[at] = gap
        gap = max(gap - shrink, least)
        at += gap
    return found


def apgd(victim: Victim, loss: Loss, obs: Tensor, eps: Tensor, start: Tensor, steps: int) -> Tensor:
    """The point of highest loss that was met, among those that change the action if there are any."""
    low, high = limits(obs, eps)
    point = previous = best = answer = start.clamp(low, high)
    scores, slope = victim._scores_and_gradient(point, loss)
    value = best_value = answer_value = checked_value = loss(scores)
    flipped, best_slope, step = scores.argmax(1) != victim.action, slope, 2 * eps
    rises, halved, gaps = torch.zeros_like(value), torch.ones_like(flipped), checkpoints(steps)
    for done in range(1, steps + 1):
        ahead = torch.addcmul(point, slope.sign(), step).clamp_(low, high)
        if done > 1:
            ahead = (point + _NEW_SHARE * (ahead - point) + (1 - _NEW_SHARE) * (point - previous)).clamp_(low, high)
        previous, point, before = point, ahead, value
        scores, slope = victim._scores_and_gradient(point, loss)
        value, flips = loss(scores), scores.argmax(1) != victim.action
        rises += value > before

        better = per_row(value > best_value, obs)
        best, best_slope = point.where(better, best), slope.where(better, best_slope)
        best_value = torch.maximum(value, best_value)
        chosen = (flips & ~flipped) | ((flips == flipped) & (value > answer_value))
        answer, answer_value = point.where(per_row(chosen, obs), answer), value.where(chosen, answer_value)
        flipped |= flips

        if done in gaps:
            halved = (rises <= _RISING_SHARE * gaps[done]) | (~halved & (best_value <= checked_value))
            back = per_row(halved, obs)
            step, point, slope = (step / 2).where(back, step), best.where(back, point), best_slope.where(back, slope)
            rises, checked_value = torch.zeros_like(value), best_value
    return answer


# From the victim and the number of each row's start, to its loss.
Goal = Callable[[Victim, Tensor], Loss]


def against_action(victim: Victim, start: Tensor) -> Loss:
    return lambda scores: losses.cross_entropy(scores, victim.action)


def by_margin(victim: Victim, start: Tensor) -> Loss:
    return lambda scores: losses.logit_ratio(scores, victim.action)


def by_regret(victim: Victim, start: Tensor) -> Loss:
    return lambda scores: losses.expected_regret(scores, victim.clean_scores)


def to_target(victim: Victim, start: Tensor) -> Loss:
    """Successive starts aim at the rivals that are closest to winning."""
    rivals = torch.sort(victim.clean_scores, dim=1, descending=True, stable=True).indices[:, 1:]
    target = rivals.gather(1, start[:, None] % _targets(victim)).squeeze(1)
    return lambda scores: losses.targeted_logit_ratio(scores, target)


def _targets(victim: Victim) -> int:
    return min(victim.clean_scores.shape[1] - 1, MAX_TARGETS)


@dataclass
class APGD(Attack):
    goal: Goal
    steps: int = 30
    restarts: int = 1
    clean_start: bool = False  # whether the first start is the observation itself; all others are random
    merit: Callable[[Victim], Tensor] = any_other_action

    def __post_init__(self) -> None:
        self.deterministic = self.clean_start and self.restarts == 1
        self.cost = self.steps * (self.restarts * (MAX_TARGETS if self.goal is to_target else 1)) ** 0.5

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        def candidates(rows: Tensor, starts: range) -> Tensor:
            each = rows.repeat_interleave(len(starts))
            start = obs[each]
            if not (self.clean_start and starts == range(1)):
                noise = rng.rows(rows.tolist()).uniform(len(starts), *obs.shape[1:]).flatten(0, 1)
                start = start + eps[each] * (2 * noise - 1)
            numbers = torch.tensor(starts, device=obs.device).repeat(len(rows))
            name = "apgd", self.goal, self.steps
            return victim.rows(each)._in_one_go(name, self._climb, obs[each], eps[each], start, numbers)

        starts = self.restarts * (_targets(victim) if self.goal is to_target else 1)
        return best_of_restarts(victim, obs, starts, self.merit(victim), candidates)

    def _climb(self, victim: Victim, obs: Tensor, eps: Tensor, start: Tensor, numbers: Tensor) -> Tensor:
        return apgd(victim, self.goal(victim, numbers), obs, eps, start, self.steps)


APGD_ATTACKS = {
    "apgd-ce": APGD(against_action),
    "apgd-margin": APGD(by_margin),
    "apgd-t": APGD(to_target, merit=lowest_scored_action),
    "minbest": APGD(against_action, clean_start=True),
    "minq": APGD(by_regret, clean_start=True, merit=lowest_scored_action),
}
