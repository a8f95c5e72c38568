"""An episode in which several futures can be tried before one is kept."""

from typing import Any

import numpy as np

from robustbench_rl.envs.base import Env, Observation, Step
from robustbench_rl.errors import UsageError

Path = tuple[int, ...]  # actions since the last `keep`


class Branching(Env):
    """No step is played twice if the game has snapshots. Without them, going back replays it from its seed."""

    def __init__(self, env: Env) -> None:
        super().__init__(env.spec)
        self._env, self.replays = env, not env.has_snapshots

    def reset(self, seed: int) -> Observation:
        obs = self._env.reset(seed)
        self._seed, self._kept = seed, list[int]()
        self._tried: dict[Path, tuple[Step, Any]] = {(): self._with_snapshot(Step(obs, 0.0, False))}
        self._path: Path = ()
        self._real: Path | None = ()  # where the game itself stands; None on an abandoned branch
        return obs

    def announce(self, action: int) -> None:
        if (*self._path, action) not in self._tried:
            self._go_to(self._path)
            self._env.announce(action)

    def step(self, action: int) -> Step:
        before, self._path = self._path, (*self._path, action)
        if self._path not in self._tried:
            self._go_to(before)
            self._tried[self._path], self._real = self._with_snapshot(self._env.step(action)), self._path
        return self._tried[self._path][0]

    def rewind(self) -> None:
        self._path = ()

    def keep(self, path: Path) -> None:
        """Go on from the end of a path that was tried, and forget the others."""
        cut = len(path)
        self._kept += path
        self._tried = {key[cut:]: value for key, value in self._tried.items() if key[:cut] == path}
        self._real = self._real[cut:] if self._real is not None and self._real[:cut] == path else None
        self.rewind()

    def _with_snapshot(self, step: Step) -> tuple[Step, Any]:
        return step, None if self.replays else self._env.snapshot()

    def _go_to(self, path: Path) -> None:
        if self._real == path:
            return
        (expected, snapshot), self._real = self._tried[path], path
        if not self.replays:
            self._env.restore(snapshot)
            return
        obs = self._env.reset(self._seed)
        for action in (*self._kept, *path):
            obs = self._env.step(action).obs
        if not np.array_equal(obs, expected.obs):
            raise UsageError(
                f"{self.spec.id} plays differently from the same seed and actions, so an attack cannot look "
                "ahead in it. Make it draw only from the generator that reset(seed=...) seeds."
            )
