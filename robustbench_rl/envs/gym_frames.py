"""The time feature and the frame stack that Stable-Baselines3's agents are often trained behind."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.errors import UsageError

_USUAL_TIME_LIMIT = 1000  # sb3-contrib's, for a game that has none


def _stacking_axis(space: spaces.Space[Any]) -> int:
    """The last, but for an image with its channels first."""
    shape = space.shape or ()
    return 0 if len(shape) == 3 and np.argmin(shape) == 0 and space.dtype == np.uint8 else -1


def stacked_shape(space: spaces.Space[Any], frames: int) -> tuple[int, ...]:
    shape = list(space.shape or (1,))
    shape[_stacking_axis(space)] *= frames
    return tuple(shape)


class Frames:
    """A game's observations, with the time feature and then the stack that an EnvSpec asks for.

    A stack starts with zeros. If its normaliser is that of one frame, they are zeros after the normaliser.
    """

    def __init__(self, spec: EnvSpec, space: spaces.Space[Any], time_limit: int | None) -> None:
        if not isinstance(space, spaces.Box) or (spec.time_feature and len(space.shape) != 1):
            raise UsageError(f"{spec.id} observes {space}, to which we cannot add a frame stack or a time feature.")
        low, high, self._count = space.low, space.high, spec.frames or 1
        self._time_limit = (time_limit or _USUAL_TIME_LIMIT) if spec.time_feature else None
        if self._time_limit:
            low, high = np.append(low, 0), np.append(high, 1)
        normalised = len(spec.normaliser.mean) if spec.normaliser else 0
        if normalised * self._count == low.size and low.ndim == 1:  # the game's own wrappers stack them already
            low, high = low[-normalised:], high[-normalised:]
        self._axis = _stacking_axis(space)
        self._blank: NDArray[Any] = np.zeros(low.shape, space.dtype)
        if spec.normaliser and normalised == low.size:
            self._blank = np.reshape(spec.normaliser.mean, low.shape).astype(space.dtype)
        low, high = (np.concatenate([end] * self._count, self._axis).astype(space.dtype) for end in (low, high))
        self.space = spaces.Box(low, high, dtype=low.dtype)

    def stacks_whole(self, is_image: bool, channels_last: bool) -> bool:
        """Whether the frames lie one after another in the form that we give observations, and are not interleaved."""
        return self._blank.ndim == 1 or (is_image and self._blank.ndim == 3 and channels_last == (self._axis == -1))

    def first(self, obs: Any) -> NDArray[Any]:
        self._steps, self._frames = -1, [self._blank] * self._count
        return self.next(obs)

    def snapshot(self) -> tuple[int, bytes]:
        return self._steps, np.array(self._frames).tobytes()

    def restore(self, snapshot: tuple[int, bytes]) -> None:
        self._steps = snapshot[0]
        self._frames = list(np.frombuffer(snapshot[1], self._blank.dtype).reshape(-1, *self._blank.shape))

    def next(self, obs: Any) -> NDArray[Any]:
        self._steps += 1
        frame = np.array(obs, self._blank.dtype)
        if self._time_limit:
            frame = np.append(frame, frame.dtype.type(1 - self._steps / self._time_limit))
        self._frames = [*self._frames[1:], frame[-len(self._blank) :]]
        return np.concatenate(self._frames, self._axis)
