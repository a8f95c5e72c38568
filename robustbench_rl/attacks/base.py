"""The seam between the evaluator and attacks on one step."""

import dataclasses
from abc import ABC, abstractmethod

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.spaces.base import SPACES
from robustbench_rl.threats.base import Ball, Norm, Threat
from robustbench_rl.threats.choices import Choice
from robustbench_rl.user_code.imports import is_users_module

_MORE_STEPS = 4


class AnyAttack:
    """What attacks on one step and attacks on whole episodes declare."""

    deterministic: bool = False
    """True promises that the same input always gets the same attack, so that outcomes may be cached and shared."""
    needs_gradients: bool = True
    cost: float = 30.0
    """Roughly how many gradients one step takes. Used to order jobs and estimate the time left."""
    threats: tuple[type[Threat], ...] = (Norm,)
    """The kinds of threat that it works under."""
    spaces: tuple[str, ...] = SPACES
    """The kinds of action that it works on."""
    _needs_every_step = False  # whether it is of no use where steps or length are rationed

    def _works_under(self, threat: Threat, space: str) -> bool:
        if isinstance(threat, Choice) and is_users_module(type(self).__module__):  # which answers with observations
            return False
        return isinstance(threat, self.threats) and not (self._needs_every_step and threat.is_rationed(space))

    def refusal(self, policy: Policy, env: EnvInfo) -> str | None:
        """Any further reason why it cannot attack this agent, with what to use in its place."""
        return None


class Attack(AnyAttack, ABC):
    """Chooses what the agent sees. The evaluator projects the answer into the threat, and judges it."""

    @abstractmethod
    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        """Perturbed observations, shaped like `obs`.

        `eps` is on the scale of `obs`, with one value a row, and broadcasts against `obs`.
        """


class BuiltInAttack(Attack):
    """One of our attacks. Each is a dataclass whose repr shows all its settings.

    It answers with a point of the threat's ball, which under a Choice is a setting and no observation.
    """

    aims = True  # if not, it cannot tell what a strike is worth

    def with_more_steps(self) -> "BuiltInAttack | None":
        """For a probe of whether it has converged. An attack that is one step by definition has none."""
        if (steps := getattr(self, "steps", 1)) == 1:
            return None
        return dataclasses.replace(self, steps=_MORE_STEPS * steps)  # type: ignore[type-var]


class BallSearch(BuiltInAttack):
    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        return self.find(victim, victim._threat.ball(obs, eps), rng)

    @abstractmethod
    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        """A point of the ball for each row."""
