"""The baseline that knows nothing about the agent."""

from dataclasses import dataclass

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import Attack, Victim


@dataclass
class UniformNoise(Attack):
    needs_gradients = False
    cost = 0.5

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        return obs + eps * (2 * rng.uniform(*obs.shape[1:]) - 1)
