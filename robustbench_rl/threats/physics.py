"""A robot that differs from the one that the agent was trained on."""

from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.threats.choices import ListedChoice, Setting
from robustbench_rl.threats.ledger import Ledger, TimeStep


class PhysicsChange(ListedChoice):
    """The setting that is chosen at an episode's first step holds to its end."""

    keeps_ledger = True

    def misfit(self, env: EnvInfo) -> str | None:
        if self.step_share < 1:
            return "It holds for a whole episode. Leave out --step-share."
        return None if env.has_physics else f"It changes a robot, and {env.spec.id} does not run on MuJoCo."

    def settings(self, radius: float) -> list[Setting]:
        return [(sign * share,) for share in (1.0, 0.75, 0.5, 0.25) for sign in (1, -1)]

    def noted(self, ledgers: list[Ledger], obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> list[Ledger]:
        return [
            ledger if step.step else ledger._replace(physics=self.factors(1 + setting * step.eps))
            for ledger, (setting,), step in zip(ledgers, choice.tolist(), steps, strict=True)
        ]

    @abstractmethod
    def factors(self, factor: float) -> tuple[float, float]:
        """As `Ledger.physics`."""


class Mass(PhysicsChange):
    def factors(self, factor: float) -> tuple[float, float]:
        return factor, 1.0


class Friction(PhysicsChange):
    def factors(self, factor: float) -> tuple[float, float]:
        return 1.0, factor
