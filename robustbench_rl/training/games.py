"""The games that a learner plays: side by side, each starting over when it ends."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustbench_rl import seeds
from robustbench_rl.envs.base import EnvSpec, Observation
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import make_env
from robustbench_rl.training.settings import Settings


class Transitions(NamedTuple):
    """One step of every game."""

    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    ended: NDArray[np.bool_]  # terminated or cut off
    next_obs: NDArray[Any]  # what the action led to, even where a new episode has begun since


class Games:
    def __init__(self, spec: EnvSpec, count: int, settings: Settings, rng: np.random.Generator) -> None:
        self._envs = [make_env(spec) for _ in range(count)]
        self._max_steps = settings.max_steps or self._envs[0].max_steps
        self._seeds = range(settings.levels) if family(spec.id) == "procgen" else seeds.TRAINING
        self._rng = rng
        self._returns, self._lengths = [0.0] * count, [0] * count
        self.actions = self._envs[0].actions
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=20)
        self.obs = np.stack([self._reset(index) for index in range(count)])

    def _reset(self, index: int) -> Observation:
        self._returns[index], self._lengths[index] = 0.0, 0
        return self._envs[index].reset(int(self._rng.integers(self._seeds.start, self._seeds.stop)))

    def step(self, actions: NDArray[np.int64]) -> Transitions:
        steps = [env.step(action) for env, action in zip(self._envs, actions.tolist(), strict=True)]
        next_obs = np.stack([step.obs for step in steps])
        self.obs = next_obs.copy()
        ended = np.zeros(len(steps), bool)
        for index, step in enumerate(steps):
            self._returns[index] += step.reward
            self._lengths[index] += 1
            if step.terminated or step.truncated or self._lengths[index] >= self._max_steps:
                ended[index] = True
                self.episodes += 1
                self.recent_returns.append(self._returns[index])
                self.obs[index] = self._reset(index)
        reward = np.array([step.reward for step in steps], np.float32)
        return Transitions(reward, np.array([step.terminated for step in steps]), ended, next_obs)

    def close(self) -> None:
        for env in self._envs:
            env.close()
