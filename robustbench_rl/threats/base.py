"""The seam between threats and everything that plays under one."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import EnvInfo, describe
from robustbench_rl.spaces.base import ActionSpace
from robustbench_rl.spaces.observations import PIXEL_MAX, ObservationRange
from robustbench_rl.threats.ledger import Ledger, TimeStep

_ROUNDING = 1e-4  # pixel values


class Threat:
    """What may happen between the game and the agent. Define `observation`, `action` or both, or subclass `Norm`.

    `eps` is as the user gave it. It has one value a row, and broadcasts against the first argument.
    """

    obs_range = ObservationRange()  # of the game; see `on`
    typical_steps = 1  # likewise
    step_share = 1.0  # of the steps so far, that may be touched
    limits_length = False  # whether the changes of an episode share one budget
    keeps_ledger = False  # whether it needs one even where nothing is rationed
    has_bounds = False  # whether certificates cover it
    mixes_eps = True  # whether the rows of a batch may have different eps
    fits_graphs = False  # whether a CUDA graph can hold a search within it

    def observation(self, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        """What the agent is shown in place of `obs`. The result is clipped to the valid range."""
        return obs

    def action(self, action: Tensor, eps: Tensor, rng: Draws, space: ActionSpace) -> Tensor:
        """What the game gets in place of the agent's `action`."""
        return action

    @property
    def disturbs(self) -> bool:
        """Whether it changes observations or actions by itself, without an attack."""
        return type(self).observation is not Threat.observation or type(self).action is not Threat.action

    def misfit(self, env: EnvInfo) -> str | None:
        """Why it does not apply to this game, if it does not."""
        return None

    def on(self, game: EnvSpec, whole_pixels: bool = False) -> Self:
        """The same threat, with the game's valid range and its unit of eps."""
        fitted, env = copy.copy(self), describe(game)
        fitted.obs_range, fitted.typical_steps = replace(env.obs_range, whole_pixels=whole_pixels), env.typical_steps
        return fitted

    def radius(self, eps: float) -> float:
        """Converts eps as users give it to the scale that the threat works on."""
        return eps / self.obs_range.eps_per_unit

    def is_rationed(self, space: str) -> bool:
        """Whether a strike now leaves less for later, with this kind of action."""
        return self.step_share < 1 or self.limits_length

    def varies_between_steps(self, space: str) -> bool:
        """Whether it may treat the same observation otherwise at another step, whatever the attack."""
        return self.disturbs or self.keeps_ledger or self.is_rationed(space)

    def share_of_steps(self, eps: float) -> float:
        return self.step_share

    def strikes_left(self, step: TimeStep) -> int:
        """How many more steps may be touched by the end of this one."""
        return int(self.share_of_steps(step.eps) * (step.step + 1) + 1e-9) - step.ledger.touched


class Searchable(Threat, ABC):
    """A threat within which an attack chooses. Its choice at each step is a point of `ball`."""

    @abstractmethod
    def ball(self, obs: Tensor, radius: Tensor | float) -> "Ball": ...

    @abstractmethod
    def idle(self, obs: Tensor) -> Tensor:
        """The choice that changes nothing."""

    @abstractmethod
    def shown(self, obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        """What the agent sees under this choice."""

    def taken(self, action: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        """What the game gets under this choice."""
        return action

    def radius_at(self, step: TimeStep) -> float:
        return self.radius(step.eps)

    def noted(self, ledgers: list[Ledger], obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> list[Ledger]:
        """The ledgers, with what else the threat must remember of these steps."""
        return ledgers


class Norm(Searchable):
    """An attack chooses any change to each observation whose norm is at most eps. Tensors are [B, ...]."""

    @abstractmethod
    def project(self, change: Tensor, radius: Tensor) -> Tensor:
        """The nearest change whose norm is at most `radius`, which is eps on the scale of observations."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of norm 1 that most raises a function with this gradient."""

    def ball(self, obs: Tensor, radius: Tensor | float) -> "Ball":
        return Ball(obs, like(obs, radius), *self.obs_range.limits(obs, math.inf), self)

    def idle(self, obs: Tensor) -> Tensor:
        return obs

    def shown(self, obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        """Whole pixels are rounded towards the true ones, since rounding away could leave the ball."""
        if not self.obs_range.whole_pixels:
            return choice
        levels = (choice - obs) * PIXEL_MAX
        return self.obs_range.as_shown(obs + (levels + _ROUNDING * levels.sign()).trunc() / PIXEL_MAX)

    def usual_change(self, eps: float, values: int) -> float:
        """By about how much an attack moves those that it moves, of an observation's values."""
        return self.radius(eps)


class Ball(NamedTuple):
    """For each row of a batch, the valid observations within `radius` of `centre`."""

    centre: Tensor
    radius: Tensor  # one value, or one for each row; it broadcasts against `centre`
    low: Tensor  # no entry may go below this, or above `high`
    high: Tensor
    norm: Norm

    def _within_radius(self, point: Tensor) -> Tensor:
        return self.centre + self.norm.project(point - self.centre, self.radius)

    def project(self, point: Tensor) -> Tensor:
        return self._within_radius(point).clamp(self.low, self.high)

    def is_beyond_radius(self, point: Tensor) -> Tensor:
        """[B], by more than rounding. A point that only leaves the valid range is not."""
        room = 1e-3 * self.radius + 1e-6 * (1 + self.centre.abs())
        return ((point - self._within_radius(point)).abs() > room).flatten(1).any(1)

    def steepest_step(self, point: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        """The move of that size which most raises a function with this gradient, projected."""
        return self.project(point + size * self.norm.steepest(gradient).nan_to_num(0))

    def sample(self, uniform: Tensor) -> Tensor:
        """A random point, from draws in [0, 1). It may still lie outside the valid range."""
        return self._within_radius(self.centre + self.radius * (2 * uniform - 1))

    def sample_in_place(self, uniform: Tensor) -> Tensor:
        """As `sample`, up to rounding. It may overwrite the draws."""
        return self.sample(uniform)


def like(other: Tensor, value: Tensor | float) -> Tensor:
    return other.new_full((), value) if isinstance(value, int | float) else value


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """[B] in the shape that broadcasts against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def refuse_masks(env: EnvInfo) -> str | None:
    return f"It could lead to actions that the masks of {env.spec.id} rule out." if env.spec.masks else None
