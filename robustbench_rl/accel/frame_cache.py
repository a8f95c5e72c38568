"""Games show the same frames and reach the same states again and again, so what follows from one is remembered."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.envs.registry import make_env
from robustbench_rl.spaces.base import Action, ActionSpace

CACHE_ENTRIES = 250_000  # about 70 MB

Value = TypeVar("Value")
# Games are played side by side, so one follows another within a few steps. Each entry takes 20 to 70 kB.
_REMEMBERED_STEPS = 1024

Snapshot = Hashable  # a snapshot, equal to another only if both will play out alike


def frame_key(obs: NDArray[Any]) -> bytes:
    return hashlib.sha256(obs.tobytes()).digest()


class FrameCache(Generic[Value]):
    """A cache that drops the least recently used entry when it is full."""

    def __init__(self, size: int | None = None) -> None:
        self._entries, self._size = OrderedDict[Hashable, Value](), size or CACHE_ENTRIES

    def get(self, key: Hashable) -> Value | None:
        if (value := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: Value) -> None:
        self._entries[key] = value
        if len(self._entries) > self._size:
            self._entries.popitem(last=False)


@contextmanager
def open_sharing_envs(spec: EnvSpec, count: int) -> Iterator[list[Env]]:
    """`count` games, which take turns on one emulator."""
    with closing(make_env(spec)) as env:
        emulator = _SharedEmulator(env)
        yield [_SharingEnv(emulator) for _ in range(count)]


class _SharedEmulator:
    def __init__(self, env: Env) -> None:
        self.env, self._steps = env, FrameCache[tuple[Step, Snapshot]](_REMEMBERED_STEPS)
        self._state: Snapshot = None

    def reset(self, seed: int) -> tuple[Observation, Snapshot]:
        obs, self._state = self.env.reset(seed), self.env.snapshot()
        return obs, self._state

    def step(self, state: Snapshot, action: Action) -> tuple[Step, Snapshot]:
        if (known := self._steps.get((state, action))) is None:
            if state is not self._state:
                self.env.restore(state)
            step, self._state = self.env.step(action), self.env.snapshot()
            self._steps.put((state, action), known := (step, self._state))
        return known


class _SharingEnv(Env):
    def __init__(self, emulator: _SharedEmulator) -> None:
        super().__init__(emulator.env.spec)
        self._emulator = emulator
        self._state: Snapshot = None

    @property
    def action_space(self) -> ActionSpace:
        return self._emulator.env.action_space

    def reset(self, seed: int) -> Observation:
        obs, self._state = self._emulator.reset(seed)
        return obs

    def step(self, action: Action) -> Step:
        step, self._state = self._emulator.step(self._state, action)
        return step._replace(obs=step.obs.copy())  # a user's attack may write to it

    def snapshot(self) -> Snapshot:
        return self._state

    def restore(self, snapshot: Snapshot) -> None:
        self._state = snapshot
