"""A replay buffer that stores each observation once, as the environment gave it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from robustbench_rl.training.games import Transitions

Frames = NDArray[Any] | Tensor
_MOST_OF_GPU = 0.5  # of its free memory
_REWRITTEN_AT_ONCE = 128


class Batch(NamedTuple):
    obs: Frames
    action: NDArray[np.int64]
    reward: NDArray[np.float32]  # discounted sum over up to n steps
    discount: NDArray[np.float32]  # weight of next_obs's value; 0 if the episode terminated
    next_obs: Frames
    notes: NDArray[np.float32]  # [B, n]


class Walk(NamedTuple):
    """Consecutive steps [B, L]. Where the episode or the stored steps end, `acted` does."""

    obs: Frames  # only the first few
    action: NDArray[np.int64]
    reward: NDArray[np.float32]  # 0 where not acted
    notes: NDArray[np.float32]  # [B, L, n]; 0 where not acted
    acted: NDArray[np.bool_]
    terminated: NDArray[np.bool_]  # [B]: whether the last step acted ended the episode for good
    next_obs: Frames  # after that step


class _OnDevice:
    """Observations in a GPU's memory, indexed as an array is. Each is uploaded once, not each time it is sampled."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: torch.device) -> None:
        self._values = torch.zeros(shape, dtype=getattr(torch, dtype.name), device=device)

    def __getitem__(self, at: Any) -> Tensor:
        return self._values[tuple(map(self._upload, at))]

    def __setitem__(self, at: Any, obs: NDArray[Any]) -> None:
        self._values[tuple(map(self._upload, at))] = self._upload(obs)

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return torch.as_tensor(values, device=self._values.device)


def _has_room(device: torch.device, size: int) -> bool:
    return device.type == "cuda" and size <= _MOST_OF_GPU * torch.cuda.mem_get_info(device)[0]


class Replay:
    """A ring of slots for each game.

    A slot holds an observation and, once `_acted` is set, the step taken from it. The last
    observation of an episode and the newest of a ring have no step, so n-step walks stop there.
    """

    def __init__(self, capacity: int, first_obs: NDArray[Any], device: torch.device, notes: int = 0) -> None:
        """`notes` is how many numbers of its own the learner keeps with each step."""
        games = len(first_obs)
        shape = (games, max(capacity // games, 4))
        frames = shape + first_obs.shape[1:], first_obs.dtype
        self._obs = _OnDevice(*frames, device) if _has_room(device, shape[1] * first_obs.nbytes) else np.zeros(*frames)
        self._action = np.zeros(shape, np.int64)
        self._reward = np.zeros(shape, np.float32)
        self._notes = np.zeros((*shape, notes), np.float32)
        self._terminated = np.zeros(shape, bool)
        self._acted = np.zeros(shape, bool)
        self._newest = np.zeros(games, np.int64)  # counts up without wrapping
        self._slots = shape[1]
        self._obs[np.arange(games), self._newest] = first_obs

    def add(self, action: NDArray[np.int64], step: Transitions, obs_now: NDArray[Any], notes: ArrayLike = 0) -> None:
        """Record one step of every game. `obs_now` differs from `step.next_obs` after a reset."""
        games = np.arange(len(action))
        at = games, self._newest % self._slots
        self._action[at], self._reward[at], self._notes[at] = action, step.reward, notes
        self._terminated[at], self._acted[at] = step.terminated, True
        self._push(games, step.next_obs)
        self._push(games[step.ended], obs_now[step.ended])

    def _push(self, games: NDArray[np.int64], obs: NDArray[Any]) -> None:
        self._newest[games] += 1
        at = games, self._newest[games] % self._slots
        self._obs[at], self._acted[at] = obs, False

    def _choose(self, size: int, rng: np.random.Generator) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        game, slot = np.zeros(size, np.int64), np.zeros(size, np.int64)
        redraw = np.ones(size, bool)
        while count := int(redraw.sum()):
            game[redraw] = rng.integers(len(self._newest), size=count)
            slot[redraw] = rng.integers(min(self._newest.max(), self._slots), size=count)
            redraw = ~self._acted[game, slot]
        return game, slot

    def walk(self, size: int, length: int, rng: np.random.Generator, frames: int = 1) -> Walk:
        game, first = self._choose(size, rng)
        at = game[:, None], (first[:, None] + np.arange(length)) % self._slots
        acted = np.logical_and.accumulate(self._acted[at], 1)
        return Walk(
            self._obs[at[0], at[1][:, :frames]],
            self._action[at],
            self._reward[at] * acted,
            self._notes[at] * acted[..., None],
            acted,
            np.asarray((self._terminated[at] & acted).any(1)),
            self._obs[game, (first + acted.sum(1)) % self._slots],
        )

    def sample(self, size: int, n_step: int, gamma: float, rng: np.random.Generator) -> Batch:
        walk, powers = self.walk(size, n_step, rng), np.float32(gamma) ** np.arange(n_step + 1, dtype=np.float32)
        discount = powers[walk.acted.sum(1)] * ~walk.terminated
        action, notes = walk.action[:, 0].copy(), walk.notes[:, 0].copy()
        return Batch(walk.obs[:, 0], action, walk.reward @ powers[:-1], discount, walk.next_obs, notes)

    def rewrite_notes(self, first_notes: Callable[[Frames], NDArray[np.float32]]) -> None:
        """Replace the first few notes of every stored step by what its observation gives."""
        games, slots = np.nonzero(self._acted)
        for start in range(0, len(games), _REWRITTEN_AT_ONCE):
            at = games[start : start + _REWRITTEN_AT_ONCE], slots[start : start + _REWRITTEN_AT_ONCE]
            notes = first_notes(self._obs[at])
            self._notes[(*at, slice(notes.shape[1]))] = notes
