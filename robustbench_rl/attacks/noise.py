"""The baseline that knows nothing about the agent."""

from dataclasses import dataclass

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import BuiltInAttack
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.base import Ball, Threat


@dataclass
class UniformNoise(BuiltInAttack):
    needs_gradients = False
    cost = 0.5
    threats = (Threat,)  # under a threat that is no norm, only the threat's own disturbances act

    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        return ball.sample(rng.uniform(*ball.centre.shape[1:]))
