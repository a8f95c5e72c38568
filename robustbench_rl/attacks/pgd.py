"""Projected gradient descent (Madry et al., 2018). FGSM and BCL's RI-FGSM attacks are one step of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robustbench_rl.attacks.cycles import repeat_steps
from robustbench_rl.attacks.restarts import RestartedAttack
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.base import Ball, Norm
from robustbench_rl.threats.linf import Linf

RI_FGSM_STEP = 0.375  # on the scale of observations


def pgd(
    gradient: Callable[[Tensor], Tensor], ball: Ball, start: Tensor, step_size: Tensor | float, steps: int
) -> Tensor:
    """Climb a loss from `start`, within the ball. The last iterate counts."""
    point = ball.project(start)
    for _ in range(steps):
        point = ball.steepest_step(point, gradient(point), step_size)
    return point


def _away_from_clean_action(victim: Victim, ball: Ball, start: Tensor, step_size: Tensor, steps: int) -> Tensor:
    return pgd(
        partial(victim.gradient, loss=victim._space.attack_loss(victim.clean_scores)), ball, start, step_size, steps
    )


@dataclass(kw_only=True)
class PGD(RestartedAttack):
    """Raises the cross-entropy of the clean action, or the distance from it in a box."""

    step_size: float
    relative: bool = True  # whether step_size is a share of eps, or on the scale of observations
    clean_start: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.threats = (Norm,) if self.relative else (Linf,)

    def random_start(self, ball: Ball, uniform: Tensor) -> Tensor:
        return ball.sample_in_place(uniform)

    def search(self, victim: Victim, ball: Ball, start: Tensor, start_number: Tensor) -> Tensor:
        step_size = self.step_size * ball.radius if self.relative else torch.full_like(ball.radius, self.step_size)
        return repeat_steps(_away_from_clean_action, victim, ball, start, step_size, self.steps)


FGSM, PGD_30 = PGD(steps=1, step_size=1.0), PGD(steps=30, step_size=0.1)
RI_FGSM = PGD(steps=1, step_size=RI_FGSM_STEP, relative=False, clean_start=False)
RI_FGSM_MULTI = replace(RI_FGSM, restarts=1000)
RI_FGSM_MULTI_T = replace(RI_FGSM_MULTI, by_score=True)
