"""The seam between the evaluator and attacks on one step."""

from abc import ABC, abstractmethod

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.victim import Victim, ball_around
from robustbench_rl.threat_model import Ball


class Attack(ABC):
    """Chooses what the agent sees. The evaluator clips the answer and judges it."""

    deterministic: bool = False
    """True promises that `perturb` ignores `rng` and keeps no memory, so outcomes may be cached."""
    needs_gradients: bool = True
    cost: float = 30.0
    """Roughly how many gradients one observation takes. Used to order jobs and estimate the time left."""

    @abstractmethod
    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        """Perturbed observations, shaped like `obs`.

        `eps` is on the scale of `obs`, with one value a row, and broadcasts against `obs`.
        """


class BuiltInAttack(Attack):
    """Ours work in the threat model's ball. Each is a dataclass, whose repr says all that it does."""

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        return self.find(victim, ball_around(victim, obs, eps), rng)

    @abstractmethod
    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        """A point of the ball for each row."""


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """[B] in the shape that broadcasts against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))
