"""Changes to the action, on its way from the agent to the game."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import EnvInfo, describe
from robustbench_rl.spaces.base import ActionSpace
from robustbench_rl.threats.base import refuse_masks
from robustbench_rl.threats.choices import Choice
from robustbench_rl.threats.ledger import TimeStep


class ActionChange(Choice):
    """A setting has a number for each of the agent's scores. `ActionSpace.changed` says what it does."""

    space: ActionSpace

    def misfit(self, env: EnvInfo) -> str | None:
        return refuse_masks(env)

    def on(self, game: EnvSpec, whole_pixels: bool = False) -> Self:
        fitted, env = super().on(game, whole_pixels), describe(game)
        fitted.size, fitted.space = env.actions, env.action_space
        return fitted

    def is_rationed(self, space: str) -> bool:
        return space == "discrete" or super().is_rationed(space)

    def share_of_steps(self, eps: float) -> float:
        return min(eps, self.step_share) if self.space.choices else self.step_share

    def taken(self, action: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        return self.space.changed(action, choice, steps[0].eps)
