"""Catch: move a paddle under a falling ball. One ball an episode, +1 if caught and -1 if not."""

from collections.abc import Hashable

import numpy as np

from robustbench_rl.envs.base import Env, Observation, Step

CELLS = 12
PIXELS_PER_CELL = 2
BACKGROUND, FOREGROUND = 32, 224


class Catch(Env):
    """The paddle is three cells wide and can reach every ball."""

    actions = 3
    action_names = ("left", "stay", "right")
    obs_shape = (1, CELLS * PIXELS_PER_CELL, CELLS * PIXELS_PER_CELL)
    typical_steps = CELLS - 1

    def reset(self, seed: int) -> Observation:
        self._row = 0
        self._ball, self._paddle = _start(seed)
        return self._draw()

    def step(self, action: int) -> Step:
        self._paddle = min(max(self._paddle + action - 1, 1), CELLS - 2)
        self._row += 1
        if self._row < CELLS - 1:
            return Step(self._draw(), 0.0, terminated=False)
        return Step(self._draw(), 1.0 if abs(self._ball - self._paddle) <= 1 else -1.0, terminated=True)

    def start_key(self, seed: int) -> Hashable:
        return _start(seed)

    def snapshot(self) -> tuple[int, int, int]:
        return self._row, self._ball, self._paddle

    def restore(self, snapshot: tuple[int, int, int]) -> None:
        self._row, self._ball, self._paddle = snapshot

    def _draw(self) -> Observation:
        cells = np.full((CELLS, PIXELS_PER_CELL, CELLS, PIXELS_PER_CELL), BACKGROUND, np.uint8)
        cells[self._row, :, self._ball] = FOREGROUND
        cells[-1, :, self._paddle - 1 : self._paddle + 2] = FOREGROUND
        return cells.reshape(self.obs_shape)


def _start(seed: int) -> tuple[int, int]:
    rng = np.random.default_rng(seed)
    return int(rng.integers(CELLS)), int(rng.integers(1, CELLS - 1))
