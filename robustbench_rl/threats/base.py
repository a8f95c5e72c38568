"""The seam between threats and everything that plays under one."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple, Self

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.spaces.base import ActionSpace
from robustbench_rl.spaces.observations import ObservationRange


class Threat:
    """What may happen between the game and the agent. Define `observation`, `action` or both, or subclass `Norm`.

    `eps` is as the user gave it. It has one value a row, and broadcasts against the first argument.
    """

    obs_range = ObservationRange()  # of the game; see `on`
    has_bounds = False  # whether certificates cover it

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

    def on(self, game: EnvSpec, whole_pixels: bool = False) -> Self:
        """The same threat, with the game's valid range and its unit of eps."""
        fitted = copy.copy(self)
        fitted.obs_range = replace(describe(game).obs_range, whole_pixels=whole_pixels)
        return fitted


class Norm(Threat, ABC):
    """An attack chooses any change to each observation whose norm is at most eps. Tensors are [B, ...]."""

    @abstractmethod
    def project(self, change: Tensor, radius: Tensor) -> Tensor:
        """The nearest change whose norm is at most `radius`, which is eps on the scale of observations."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of norm 1 that most raises a function with this gradient."""

    def ball(self, obs: Tensor, radius: Tensor | float) -> "Ball":
        return Ball(obs, like(obs, radius), *self.obs_range.limits(obs, math.inf), self)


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
