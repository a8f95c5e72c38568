"""What a student is taught: distinct frames, each with the teacher's scores."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustbench_rl.accel.frame_cache import frame_key

Floats = NDArray[np.float32]
Appearance = Callable[[NDArray[Any]], tuple[Floats, Floats]]  # frames to the least and most that a student may see

_LOSS_FLOOR = 0.02  # so that frames already mastered are still revisited


class DistillationBuffer:
    """Frames are sampled by how often they are met and how badly the student does on them.

    No agent can be certified to act differently on two frames that an attacker can make look the
    same. Given `appearance`, frames joined by a chain of such pairs form a group, with the scores of
    its most visited frame.
    """

    def __init__(self, capacity: int, like: NDArray[Any], actions: int, appearance: Appearance | None = None) -> None:
        self.obs = np.zeros((capacity, *like.shape[1:]), like.dtype)
        self.scores = np.zeros((capacity, actions), np.float32)
        self.loss, self._visits = np.zeros(capacity), np.zeros(capacity)
        self._settled = np.zeros(capacity, bool)  # merged with another frame, or seen to lead to a reward
        self._groups, self._stored = np.zeros(capacity, np.int64), 0  # each frame's group, and the next one's number
        self._slots: dict[bytes, int] = {}  # oldest first
        self._appearance = appearance
        # The maxima of each row of the two appearances rule out most pairs cheaply.
        self._outlines = np.zeros((2, capacity, like[0, ..., 0].size), np.float32)

    def visit(self, batch: NDArray[Any], teacher: Callable[[NDArray[Any]], Floats]) -> list[int]:
        """The slot of each frame. The teacher is asked only about new ones."""
        keys = [frame_key(obs) for obs in batch]
        new = {key: row for row, key in enumerate(keys) if key not in self._slots}
        for key in keys:  # so that none of them is the oldest, and makes way for another
            if key in self._slots:
                self._slots[key] = self._slots.pop(key)
        if new:
            frames = batch[list(new.values())]
            for key, obs, scores in zip(new, frames, teacher(frames), strict=True):
                self._store(key, obs, scores)
        slots = [self._slots[key] for key in keys]
        np.add.at(self._visits, slots, 1)
        return slots

    def _store(self, key: bytes, obs: NDArray[Any], scores: Floats) -> None:
        count = len(self._slots)
        slot = self._slots.pop(next(iter(self._slots))) if count == len(self.obs) else count
        self.obs[slot], self.scores[slot], self.loss[slot], self._visits[slot] = obs, scores, 1.0, 0
        self._slots[key], self._settled[slot], self._groups[slot] = slot, False, self._stored
        self._stored += 1
        if self._appearance:
            self._merge(slot, self._appearance)

    def _merge(self, slot: int, appearance: Appearance) -> None:
        count, (low, high) = len(self._slots), appearance(self.obs[slot, None])
        self._outlines[:, slot] = outline = np.stack([low.max(-1).ravel(), high.max(-1).ravel()])
        near = np.flatnonzero(_overlap(*self._outlines[:, :count], *outline))
        if len(near) > 1 and len(alike := near[_overlap(*appearance(self.obs[near]), low, high)]) > 1:
            group = np.flatnonzero(np.isin(self._groups[:count], self._groups[alike]))
            scores = self.scores[group[self._visits[group].argmax()]].copy()
            self.loss[group[self.scores[group].argmax(1) != scores.argmax()]] = 1.0
            self.scores[group], self._groups[group], self._settled[group] = scores, self._groups[slot], True

    def settle(self, slots: list[int]) -> None:
        self._settled[slots] = True

    def reconsider(self, slots: list[int], rng: np.random.Generator) -> None:
        """Give another action to one of these frames, if there is one on which nothing depends."""
        if free := [slot for slot in slots if not self._settled[slot]]:
            slot = free[rng.integers(len(free))]
            ranking = np.argsort(-self.scores[slot], kind="stable")
            swapped = [ranking[0], rng.choice(ranking[1:])]
            self.scores[slot, swapped] = self.scores[slot, swapped[::-1]]
            self.loss[slot] = 1.0

    def choose(self, size: int, rng: np.random.Generator) -> NDArray[np.int64]:
        count = len(self._slots)
        cumulative = np.cumsum(np.sqrt(self._visits[:count] * (self.loss[:count] + _LOSS_FLOOR)))
        return np.searchsorted(cumulative, rng.random(size) * cumulative[-1])


def _overlap(lows: Floats, highs: Floats, low: Floats, high: Floats) -> NDArray[np.bool_]:
    """Which of many boxes meet the one."""
    return np.asarray(((lows <= high) & (low <= highs)).all(axis=tuple(range(1, lows.ndim))))
