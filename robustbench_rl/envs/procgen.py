"""Procgen games through EnvPool. An episode's seed is its level."""

import ctypes
import sys
from functools import cache
from importlib import metadata, util
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.envs.encoding import RawForm
from robustbench_rl.envs.names import game
from robustbench_rl.errors import UsageError

ENVPOOL_VERSION = "1.2.5"  # later ones draw other pixels than the published agents were trained on
_INSTALL = "In the robustbench-rl folder, run: pip install '.[procgen]'"


@cache
def require_envpool() -> ModuleType:
    if util.find_spec("envpool") is None:
        raise UsageError(f"Procgen needs the [procgen] extra. {_INSTALL}")
    if (found := metadata.version("envpool")) != ENVPOOL_VERSION:
        raise UsageError(f"Procgen needs envpool {ENVPOOL_VERSION} for exact frames, not {found}. {_INSTALL}")
    try:
        _load_qt()
        import envpool
    except (ImportError, OSError) as error:
        raise UsageError(
            f"Procgen cannot load Qt 5 ({error}). On Debian or Ubuntu: apt-get install libgl1 libglib2.0-0"
        ) from None
    module: ModuleType = envpool
    return module


def _load_qt() -> None:
    """EnvPool links against Qt 5 on Linux without shipping it; the PyQt5-Qt5 wheel has it."""
    package = util.find_spec("PyQt5")
    if sys.platform == "linux" and package and package.submodule_search_locations:
        folder = Path(next(iter(package.submodule_search_locations)), "Qt5", "lib")
        for name in ("libQt5Core.so.5", "libQt5Gui.so.5"):
            ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)


class Procgen(Env):
    actions = 15
    action_names = (
        "left down", "left", "left up", "down", "stay", "up", "right down", "right", "right up",
        "key D", "key A", "key W", "key S", "key Q", "key E",
    )  # fmt: skip
    obs_shape = (3, 64, 64)
    raw = RawForm((64, 64, 3), channels_last=True)
    typical_steps = 400

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec)
        self._make = require_envpool().make_gymnasium
        self._task = f"{game(spec.id).title()}{'Hard' if spec.id.endswith(':hard') else 'Easy'}-v0"
        self._pool: Any = None
        self._pending_ticket = False

    def reset(self, seed: int) -> Observation:
        # A pool cannot be told which level to play next, so each episode gets a pool of one level.
        self._pool = self._make(self._task, num_envs=1, num_threads=1, start_level=seed, num_levels=1)
        return np.array(self._pool.reset()[0][0])

    def step_async(self, action: int) -> None:
        self._pool.send(np.array([action]))  # to the pool's own thread
        self._pending_ticket = True

    def step(self, action: int) -> Step:
        if not self._pending_ticket:
            self.step_async(action)
        self._pending_ticket = False
        obs, reward, terminated, truncated, _ = self._pool.recv()
        return Step(np.array(obs[0]), float(reward[0]), bool(terminated[0]), bool(truncated[0]))

    def close(self) -> None:
        self._pool = None
