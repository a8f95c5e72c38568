"""A replay buffer that stores each observation once, as the environment gave it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from robustbench_rl.accel.device_frames import frame_store
from robustbench_rl.play.training_games import Transitions

Frames = NDArray[Any] | Tensor
Places = tuple[NDArray[np.int64], NDArray[np.int64]]  # the game and the slot of each step
_REWRITTEN_AT_ONCE = 128
_CANDIDATES = 32  # for each step of a prioritised batch
_LEAST_ERROR = 1e-3  # so that every step can be drawn again


class Batch(NamedTuple):
    obs: Frames
    action: NDArray[np.int64]
    reward: NDArray[np.float32]  # discounted sum over up to n steps
    discount: NDArray[np.float32]  # weight of next_obs's value; 0 if the episode terminated
    next_obs: Frames
    extras: NDArray[np.float32]  # [B, n]


class Segment(NamedTuple):
    """Consecutive steps [B, L]. Where the episode or the stored steps end, `acted` does."""

    obs: Frames  # only the first few
    action: NDArray[np.int64]
    reward: NDArray[np.float32]  # 0 where not acted
    extras: NDArray[np.float32]  # [B, L, n]; 0 where not acted
    acted: NDArray[np.bool_]
    terminated: NDArray[np.bool_]  # [B]: whether the last step acted ended the episode for good
    next_obs: Frames  # after that step


class ReplayBuffer:
    """A ring of slots for each game.

    A slot holds an observation and, once `_acted` is set, the step taken from it. The last
    observation of an episode and the newest of a ring have no step, so segments stop there.
    """

    def __init__(self, capacity: int, first_obs: NDArray[Any], device: torch.device, extras: int = 0) -> None:
        """`extras` is how many numbers of its own the learner keeps with each step."""
        games = len(first_obs)
        shape = (games, max(capacity // games, 4))
        self._obs = frame_store(shape + first_obs.shape[1:], first_obs.dtype, device)
        self._action = np.zeros(shape, np.int64)
        self._reward = np.zeros(shape, np.float32)
        self._extras = np.zeros((*shape, extras), np.float32)
        self._terminated = np.zeros(shape, bool)
        self._acted = np.zeros(shape, bool)
        self._errors = np.zeros(shape, np.float32)
        self._new_error = 1.0  # given to steps that no update has seen, so that one soon does
        self._newest = np.zeros(games, np.int64)  # counts up without wrapping
        self._slots = shape[1]
        self._obs[np.arange(games), self._newest] = first_obs

    def add(self, action: NDArray[np.int64], step: Transitions, obs_now: NDArray[Any], extras: ArrayLike = 0) -> None:
        """Record one step of every game. `obs_now` differs from `step.next_obs` after a reset."""
        games = np.arange(len(action))
        at = games, self._newest % self._slots
        self._action[at], self._reward[at], self._extras[at] = action, step.reward, extras
        self._terminated[at], self._acted[at], self._errors[at] = step.terminated, True, self._new_error
        self._push(games, step.next_obs)
        self._push(games[step.ended], obs_now[step.ended])

    def replace_newest(self, obs: NDArray[Any]) -> None:
        self._obs[np.arange(len(obs)), self._newest % self._slots] = obs

    def _push(self, games: NDArray[np.int64], obs: NDArray[Any]) -> None:
        self._newest[games] += 1
        at = games, self._newest[games] % self._slots
        self._obs[at], self._acted[at] = obs, False

    def draw_uniformly(self, size: int, rng: np.random.Generator) -> Places:
        game, slot = np.zeros(size, np.int64), np.zeros(size, np.int64)
        redraw = np.ones(size, bool)
        while count := int(redraw.sum()):
            game[redraw] = rng.integers(len(self._newest), size=count)
            slot[redraw] = rng.integers(min(self._newest.max(), self._slots), size=count)
            redraw = ~self._acted[game, slot]
        return game, slot

    def draw_by_error(self, size: int, power: float, rng: np.random.Generator) -> tuple[Places, NDArray[np.float32]]:
        """Prioritised replay (Schaul et al., 2016). Also returns each step's chance, relative to a uniform draw.

        The steps are drawn from uniform candidates, so the cost does not grow with the buffer.
        """
        game, slot = self.draw_uniformly(size * _CANDIDATES, rng)
        priority = (self._errors[game, slot] + _LEAST_ERROR) ** np.float32(power)
        chosen = rng.choice(len(game), size, p=priority / priority.sum())
        return (game[chosen], slot[chosen]), priority[chosen] / priority.mean()

    def record_errors(self, places: Places, errors: NDArray[np.float32]) -> None:
        self._errors[places] = errors
        self._new_error = max(0.999 * self._new_error, float(errors.max()))

    def segments(self, places: Places, length: int, frames: int = 1) -> Segment:
        game, first = places
        at = game[:, None], (first[:, None] + np.arange(length)) % self._slots
        acted = self._acted[at]
        acted[:, 1:] &= ~self._terminated[at][:, :-1]
        acted = np.logical_and.accumulate(acted, 1)
        return Segment(
            self._obs[at[0], at[1][:, :frames]],
            self._action[at],
            self._reward[at] * acted,
            self._extras[at] * acted[..., None],
            acted,
            np.asarray((self._terminated[at] & acted).any(1)),
            self._obs[game, (first + acted.sum(1)) % self._slots],
        )

    def batch(self, places: Places, n_step: int, gamma: float, scale: Callable[[Any], Any] = np.asarray) -> Batch:
        """`scale` is applied to each reward before they are summed."""
        segment, powers = self.segments(places, n_step), np.float32(gamma) ** np.arange(n_step + 1, dtype=np.float32)
        discount = powers[segment.acted.sum(1)] * ~segment.terminated
        action, extras = segment.action[:, 0].copy(), segment.extras[:, 0].copy()
        return Batch(segment.obs[:, 0], action, scale(segment.reward) @ powers[:-1], discount, segment.next_obs, extras)

    def rewrite_extras(self, first_extras: Callable[[Frames], NDArray[np.float32]]) -> None:
        """Replace the first few extras of every stored step by what its observation gives."""
        games, slots = np.nonzero(self._acted)
        for start in range(0, len(games), _REWRITTEN_AT_ONCE):
            at = games[start : start + _REWRITTEN_AT_ONCE], slots[start : start + _REWRITTEN_AT_ONCE]
            extras = first_extras(self._obs[at])
            self._extras[(*at, slice(extras.shape[1]))] = extras
