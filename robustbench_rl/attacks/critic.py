"""An attack through the agent's own critic (Pattanaik et al., 2018; Zhang et al., 2020)."""

from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor

from robustbench_rl.agents.critics import critic_of
from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy
from robustbench_rl.attacks.base import BallSearch
from robustbench_rl.attacks.pgd import pgd
from robustbench_rl.attacks.victim import Victim, input_gradient
from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.threats.base import Ball

_critic_of = lru_cache(maxsize=1)(critic_of)


@dataclass
class CriticAttack(BallSearch):
    """Lowers Q(true observation, action taken). Or, if the critic rates only states, V(observation shown)."""

    steps: int = 10
    step_size: float = 0.25  # a share of eps
    deterministic = True
    spaces = ("box",)

    def __post_init__(self) -> None:
        self.cost = self.steps

    def refusal(self, policy: Policy, env: EnvInfo) -> str | None:
        return (
            None if critic_of(policy) else "It needs a critic without memory, and the agent brings none. Use director."
        )

    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        critic = _critic_of(victim._runner.policy)
        assert critic

        def lower_q(scores: Tensor) -> Tensor:
            return -critic.module(ball.centre.double(), victim._space.straight_through(scores).double())

        def gradient(point: Tensor) -> Tensor:
            if critic.rates_actions:
                return victim.gradient(point, lower_q)
            return input_gradient(critic.module, lambda value: -value, point.double()).float()

        return pgd(gradient, ball, ball.centre, self.step_size * ball.radius, self.steps)
