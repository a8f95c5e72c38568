"""FGSM, PGD and the RI-FGSM family: one sign-step loop with different starts and goals."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.ascent import ascend, limits
from robustbench_rl.attacks.base import Attack, Victim
from robustbench_rl.attacks.losses import cross_entropy
from robustbench_rl.attacks.restarts import any_other_action, best_of_restarts


@dataclass
class SignAttack(Attack):
    """Raises the cross-entropy of the clean action."""

    steps: int
    step_size: float
    restarts: int = 1
    relative: bool = True  # whether step_size is a share of eps, or on the [0, 1] scale
    clean_start: bool = True  # whether the first start is the observation itself; all others are random
    merit: Callable[[Victim], Tensor] = any_other_action

    def __post_init__(self) -> None:
        self.deterministic = self.clean_start and self.restarts == 1
        self.cost = self.steps * self.restarts**0.5  # most observations end early

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        if self.restarts == 1:
            return self._climb(victim, obs, eps, None if self.clean_start else rng.uniform(*obs.shape[1:]))

        def candidates(rows: Tensor, starts: range) -> Tensor:
            each = rows.repeat_interleave(len(starts))
            noise = None
            if not (self.clean_start and starts == range(1)):
                noise = rng.rows(rows.tolist()).uniform(len(starts), *obs.shape[1:]).flatten(0, 1)
            return self._climb(victim.rows(each), obs[each], eps[each], noise)

        return best_of_restarts(victim, obs, self.restarts, self.merit(victim), candidates)

    def _climb(self, victim: Victim, obs: Tensor, eps: Tensor, noise: Tensor | None) -> Tensor:
        start = obs if noise is None else noise.mul_(2 * eps).sub_(eps).add_(obs)
        step = self.step_size * eps if self.relative else torch.full_like(eps, self.step_size)
        return victim._in_one_go(("sign steps", self.steps), self._ascend, start, *limits(obs, eps), step)

    def _ascend(self, victim: Victim, start: Tensor, low: Tensor, high: Tensor, step: Tensor) -> Tensor:
        action = victim.action

        def gradient(point: Tensor) -> Tensor:
            return victim.gradient(point, lambda scores: cross_entropy(scores, action))

        return ascend(gradient, start, low, high, step, self.steps)
