"""Attacks that only some agents can meet, and that say why."""

from abc import ABC, abstractmethod

from robustbench_rl.agents.policy import Policy
from robustbench_rl.envs.action_space import Box
from robustbench_rl.envs.registry import EnvInfo


class Limited(ABC):
    @abstractmethod
    def refusal(self, policy: Policy, env: EnvInfo) -> str | None:
        """Why it cannot attack this agent, and what to use in its place. None if it can."""


def unless_discrete(env: EnvInfo, needs: str, instead: str) -> str | None:
    return f"It {needs}, and box actions have none. Use {instead}." if isinstance(env.action_space, Box) else None
