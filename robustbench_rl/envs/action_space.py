"""How a policy's output becomes an action, and when two actions differ. Imports no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from robustbench_rl.errors import UsageError
from robustbench_rl.threat_model import constant_like

if TYPE_CHECKING:
    from torch import Tensor

Action = Any  # hashable: a whole number, or a tuple of floats

FLIP_SHARE = 0.05  # of its range, by which an entry of a box action must move to count as a flip


class ActionSpace(ABC):
    """Tensors have a row for each episode."""

    @abstractmethod
    def greedy(self, scores: Tensor) -> Tensor:
        """The actions of a policy that has no `act` of its own."""

    @abstractmethod
    def checked(self, action: Tensor, rows: int, policy_name: str) -> Tensor:
        """What a policy's own `act` returned, or an error that says what is wrong with it."""

    @abstractmethod
    def differ(self, first: Tensor, second: Tensor) -> Tensor:
        """[B]: whether going from one action to the other counts as a flip."""

    @abstractmethod
    def regret(self, clean_scores: Tensor, clean_action: Tensor, action: Tensor) -> Tensor:
        """[B]: how much worse `action` is than `clean_action`, as far as the agent's own output tells."""

    @abstractmethod
    def for_game(self, action: Tensor) -> list[Action]: ...

    @abstractmethod
    def random(self, rng: np.random.Generator) -> Action: ...

    @abstractmethod
    def constants(self) -> list[Action]:
        """Those that a blind player may hold for a whole episode."""

    @abstractmethod
    def to_bytes(self, actions: Sequence[Action]) -> bytes:
        """The same on every machine."""


@dataclass(frozen=True)
class Discrete(ActionSpace):
    """A policy gives one score for each action: a Q-value or a logit."""

    count: int

    def greedy(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def checked(self, action: Tensor, rows: int, policy_name: str) -> Tensor:
        if action.shape != (rows,) or action.is_floating_point():
            raise UsageError(f"{policy_name}: act() must return one whole-number action for each row.")
        if ((action < 0) | (action >= self.count)).any():
            raise UsageError(f"{policy_name}: act() chose an action outside 0 to {self.count - 1}.")
        return action.long()

    def differ(self, first: Tensor, second: Tensor) -> Tensor:
        return first != second

    def regret(self, clean_scores: Tensor, clean_action: Tensor, action: Tensor) -> Tensor:
        return (clean_scores.gather(1, clean_action[:, None]) - clean_scores.gather(1, action[:, None])).squeeze(1)

    def for_game(self, action: Tensor) -> list[Action]:
        return action.tolist()

    def random(self, rng: np.random.Generator) -> Action:
        return int(rng.integers(self.count))

    def constants(self) -> list[Action]:
        return list(range(self.count))

    def to_bytes(self, actions: Sequence[Action]) -> bytes:
        return np.array(actions, "<i4").tobytes()


@dataclass(frozen=True)
class Box(ActionSpace):
    """A policy's scores are the action itself: the mean, if it was trained with noise."""

    low: tuple[float, ...]  # may be infinite
    high: tuple[float, ...]
    clips: bool = True  # whether actions are clipped to those bounds on their way to the game

    @property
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

    def checked(self, action: Tensor, rows: int, policy_name: str) -> Tensor:
        shape = rows, len(self.low)
        if action.squeeze().shape != tuple(size for size in shape if size > 1) or not action.is_floating_point():
            raise UsageError(f"{policy_name}: act() must return {shape[1]} floats for each row.")
        if not action.isfinite().all():
            raise UsageError(f"{policy_name}: act() gave NaN or infinity, so no episode in play was scored.")
        return self.greedy(action.reshape(shape).float())

    def differ(self, first: Tensor, second: Tensor) -> Tensor:
        return ((first - second).abs() > FLIP_SHARE * constant_like(first, self.widths)).any(1)

    def regret(self, clean_scores: Tensor, clean_action: Tensor, action: Tensor) -> Tensor:
        """The output tells only how far the action has moved."""
        return (action - clean_action).abs().amax(1)

    def for_game(self, action: Tensor) -> list[Action]:
        return list(map(tuple, action.tolist()))

    def random(self, rng: np.random.Generator) -> Action:
        return tuple(rng.uniform(*self.usual_range).tolist())

    def constants(self) -> list[Action]:
        return [tuple(np.clip(0.0, self.low, self.high).tolist())]

    def to_bytes(self, actions: Sequence[Action]) -> bytes:
        return np.array(actions, "<f4").tobytes()
