"""How a policy's output becomes an action, and when two actions differ. Imports no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from robustbench_rl.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

Action = Any  # hashable, and as the game's `step` takes it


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
