"""The baseline that knows nothing about the agent."""

from dataclasses import dataclass

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import BallSearch
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.base import Ball, Threat


@dataclass
class RandomChoice(BallSearch):
    needs_gradients = aims = False
    cost = 0.5
    threats = (Threat,)  # under a threat that leaves no choice, only its own disturbances act

    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        return ball.sample(rng.uniform(*ball.centre.shape[1:]))
