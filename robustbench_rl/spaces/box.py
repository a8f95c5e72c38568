"""Box actions: vectors of floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from robustbench_rl.errors import UsageError
from robustbench_rl.spaces.base import Action, ActionSpace, Distribution, Loss
from robustbench_rl.spaces.losses import Along, KnownLoss, gaussian_divergence, squared_distance
from robustbench_rl.spaces.observations import constant_like

if TYPE_CHECKING:
    from torch import Generator, Tensor

FLIP_SHARE = 0.05  # of its range, by which an entry of a box action must move to count as a flip
_NUDGE = 1e-3


class Gaussian(Distribution):
    """The scores are its mean. Its deviation is learnt, and the same in every state."""

    def __init__(self, log_std: Tensor) -> None:
        self._log_std = log_std

    @property
    def std(self) -> Tensor:  # type: ignore[override]
        return self._log_std.detach().exp()

    def sample(self, scores: Tensor, generator: Generator) -> Tensor:
        return scores + self.std * scores.new_empty(scores.shape).normal_(generator=generator)

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        deviations = (action - scores) / self._log_std.exp()
        return -(deviations.square() / 2 + self._log_std + math.log(2 * math.pi) / 2).sum(1)

    def entropy(self, scores: Tensor) -> Tensor:
        return (self._log_std + math.log(2 * math.pi * math.e) / 2).sum()

    def divergence(self, scores: Tensor, reference: Tensor) -> Tensor:
        return gaussian_divergence(scores, reference, self.std)


@dataclass(frozen=True)
class Box(ActionSpace):
    """A policy's scores are the action itself: the mean, if it was trained with noise."""

    low: tuple[float, ...]  # may be infinite
    high: tuple[float, ...]
    clips: bool = True  # whether actions are clipped to those bounds on their way to the game
    name, winning_margin, steering_steps = "box", np.inf, 1

    @property
    def bounds(self) -> tuple[Sequence[float], Sequence[float]]:  # type: ignore[override]
        return self.low, self.high

    @cached_property
    def usual_range(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The bounds. An entry that lacks one is taken to be 2 wide."""
        low, high = np.array(self.low), np.array(self.high)
        low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
        return low, np.where(np.isfinite(high), high, low + 2)

    @cached_property
    def widths(self) -> tuple[float, ...]:
        low, high = self.usual_range
        return tuple((high - low).tolist())

    def greedy(self, scores: Tensor) -> Tensor:
        return scores.clamp(constant_like(scores, self.low), constant_like(scores, self.high)) if self.clips else scores

    def mode(self, scores: Tensor) -> Tensor:
        return scores

    def clipped(self, actions: NDArray[Any]) -> NDArray[Any]:
        return actions.clip(self.low, self.high) if self.clips else actions

    def checked(self, action: Tensor, rows: int, who: str) -> Tensor:
        shape = rows, len(self.low)
        if action.squeeze().shape != tuple(size for size in shape if size > 1) or not action.is_floating_point():
            raise UsageError(f"{who} must return {shape[1]} floats for each row.")
        if not action.isfinite().all():
            raise UsageError(f"{who} gave NaN or infinity, so no episode in play was scored.")
        return self.greedy(action.reshape(shape).float())

    def differ(self, first: Tensor, second: Tensor) -> Tensor:
        return ((first - second).abs() > FLIP_SHARE * constant_like(first, self.widths)).any(1)

    def regret(self, clean_scores: Tensor, clean_action: Tensor, action: Tensor) -> Tensor:
        """The output tells only how far the action has moved."""
        return (action - clean_action).abs().amax(1)

    def changed(self, action: Tensor, setting: Tensor, share: float) -> Tensor:
        """Each entry moves by up to `share` of its range. One beyond a bound moves from there, as a motor's would."""
        low, high, widths = (constant_like(action, values) for values in (self.low, self.high, self.widths))
        applied = action.clamp(low, high)
        moved = (applied + share * widths * setting).clamp(low, high)
        return moved.where(moved != applied, action)

    def setting_towards(self, direction: Tensor) -> Tensor:
        return direction.sign()

    def for_game(self, action: Tensor) -> list[Action]:
        return list(map(tuple, action.tolist()))

    def random(self, rng: np.random.Generator) -> Action:
        low, high = self.usual_range
        return tuple((low + (high - low) * rng.random(len(low))).tolist())

    def constants(self) -> list[Action]:
        return [tuple(np.clip(0.0, self.low, self.high).tolist())]

    def to_bytes(self, actions: Sequence[Action]) -> bytes:
        return np.array(actions, "<f4").tobytes()

    def as_bars(self, action: Action) -> NDArray[np.float64]:
        return 2 * (np.array(action) - self.usual_range[0]) / self.widths - 1

    def distribution(self, log_std: Tensor | None) -> Distribution:
        assert log_std is not None
        return Gaussian(log_std)

    def loss_against(self, action: Tensor) -> Loss:
        return partial(squared_distance, reference=action)

    def attack_loss(self, clean_scores: Tensor) -> Loss:
        return _AwayFrom(self, self.greedy(clean_scores))

    def loss_towards(self, direction: Tensor, effects: Tensor) -> Loss:
        return Along(direction)

    def goal(self, clean_action: Tensor, effects: Tensor) -> Tensor:
        return clean_action

    def margin(self, scores: Tensor, goal: Tensor) -> Tensor:
        return _AwayFrom(self, goal)(scores)

    def harm(self, scores: Tensor, clean_scores: Tensor, by_score: bool) -> Tensor:
        return self.attack_loss(clean_scores)(scores)


class _AwayFrom(KnownLoss):
    """The squared distance from a point just beside the clean action, where the gradient would be zero."""

    def __init__(self, space: Box, action: Tensor) -> None:
        self._space, self._beside = space, action + action.new_full((), _NUDGE).copysign(action)

    def __call__(self, scores: Tensor) -> Tensor:
        return squared_distance(self._space.straight_through(scores), self._beside)

    def gradient(self, scores: Tensor) -> Tensor:
        offset = self._space.greedy(scores) - self._beside
        return offset + offset
