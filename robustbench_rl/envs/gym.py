"""Any Gymnasium environment with discrete actions."""

import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.errors import UsageError

# CartPole leaves its velocities unbounded; these limits hold what it reaches before it falls.
_CARTPOLE_LIMITS = (2.4, 4.0, 0.21, 4.0)
_SYMMETRIC_LIMITS = {"CartPole-v0": _CARTPOLE_LIMITS, "CartPole-v1": _CARTPOLE_LIMITS}
_UNBOUNDED = 1e30  # some spaces write "no bound" as the largest float32


class Gym(Env):
    """uint8 images are put channels first. Anything else is flattened and mapped to [0, 1]."""

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*is out of date")  # the version was asked for by name
                self._env = gymnasium.make(spec.id, disable_env_checker=True)
        except (gymnasium.error.Error, ImportError) as error:
            raise UsageError(f"Cannot make {spec.id}: {error}") from None
        action_space, space = self._env.action_space, self._env.observation_space
        if not isinstance(action_space, spaces.Discrete):
            raise UsageError(f"{spec.id} has the actions {action_space}. Only discrete actions are supported.")
        self.actions, self._first_action = int(action_space.n), int(action_space.start)
        if self._env.spec and self._env.spec.max_episode_steps:
            self.max_steps = self.typical_steps = self._env.spec.max_episode_steps
        self._image = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)
        if not self._image:
            self._low, self._high = self._range(space)
            self.spec = spec.model_copy(update={"low": tuple(self._low.tolist()), "high": tuple(self._high.tolist())})
        self.obs_shape = self._convert(space.sample()).shape

    def _range(self, space: spaces.Space[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        name = self.spec.id
        if not space.is_np_flattenable:
            raise UsageError(f"{name} has the observations {space}, which are not a fixed number of values.")
        flat: Any = spaces.flatten_space(space)
        low, high = flat.low, flat.high
        if self.spec.low is not None and self.spec.high is not None:
            low, high = self.spec.low, self.spec.high
        elif name in _SYMMETRIC_LIMITS:
            low, high = np.negative(_SYMMETRIC_LIMITS[name]), _SYMMETRIC_LIMITS[name]
        if not {len(low), len(high)} <= {1, len(flat.low)}:
            raise UsageError(f"{name} observes {len(flat.low)} values. Give one limit, or one for each.")
        low, high = (np.broadcast_to(np.asarray(limit, np.float64), flat.shape) for limit in (low, high))
        if not (np.abs([low, high]) < _UNBOUNDED).all():
            raise UsageError(f"{name} has unbounded observations, so eps has no scale. Give --obs-low and --obs-high.")
        if (low > high).any():
            raise UsageError("--obs-low is above --obs-high. Swap them.")
        return low, np.where(high > low, high, low + 1)

    def _convert(self, obs: Any) -> Observation:
        if self._image:
            image = np.atleast_3d(obs)
            channels_last = image.shape[2] <= image.shape[0]
            return np.array(image.transpose(2, 0, 1) if channels_last else image, np.uint8, order="C")
        values = np.asarray(spaces.flatten(self._env.observation_space, obs))
        return np.clip((values - self._low) / (self._high - self._low), 0, 1).astype(np.float32)

    def reset(self, seed: int) -> Observation:
        return self._convert(self._env.reset(seed=seed)[0])

    def step(self, action: int) -> Step:
        obs, reward, terminated, truncated, _ = self._env.step(self._first_action + action)
        return Step(self._convert(obs), float(reward), bool(terminated), bool(truncated))

    def close(self) -> None:
        self._env.close()
