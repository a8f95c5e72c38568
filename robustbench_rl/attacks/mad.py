"""Maximal action difference (Zhang et al., 2020)."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from robustbench_rl.attacks.pgd import pgd
from robustbench_rl.attacks.restarts import RestartedAttack
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.base import Ball


@dataclass(kw_only=True)
class MAD(RestartedAttack):
    """Raises the distance from the clean action, or with discrete actions the KL divergence from the clean policy.

    Both are flat at the clean observation, so it starts from a random one.
    """

    steps: int = 10
    step_size: float = 0.25  # a share of eps
    clean_start: bool = False

    def search(self, victim: Victim, ball: Ball, start: Tensor, start_number: Tensor) -> Tensor:
        loss = victim._space.divergence_loss(victim.clean_scores)
        return pgd(partial(victim.gradient, loss=loss), ball, start, self.step_size * ball.radius, self.steps)
