"""Games that reach the same state share the steps from there on. Pong's few starts soon run together."""

from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager

from robustbench_rl.accel.frame_cache import FrameCache
from robustbench_rl.envs.action_space import Action, ActionSpace
from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.envs.registry import make_env

# Games are played side by side, so one follows another within a few steps. Each entry takes 20 to 70 kB.
_REMEMBERED_STEPS = 1024

State = Hashable  # a snapshot, equal to another only if both will play out alike


@contextmanager
def open_sharing_envs(spec: EnvSpec, count: int) -> Iterator[list[Env]]:
    """`count` games, which take turns on one emulator."""
    with closing(make_env(spec)) as env:
        emulator = _SharedEmulator(env)
        yield [_SharingEnv(emulator) for _ in range(count)]


class _SharedEmulator:
    def __init__(self, env: Env) -> None:
        self.env, self._steps = env, FrameCache[tuple[Step, State]](_REMEMBERED_STEPS)
        self._state: State = None

    def reset(self, seed: int) -> tuple[Observation, State]:
        obs, self._state = self.env.reset(seed), self.env.snapshot()
        return obs, self._state

    def step(self, state: State, action: Action) -> tuple[Step, State]:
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
        self._state: State = None

    @property
    def action_space(self) -> ActionSpace:
        return self._emulator.env.action_space

    def reset(self, seed: int) -> Observation:
        obs, self._state = self._emulator.reset(seed)
        return obs

    def step(self, action: Action) -> Step:
        step, self._state = self._emulator.step(self._state, action)
        return step._replace(obs=step.obs.copy())  # a user's attack may write to it

    def snapshot(self) -> State:
        return self._state

    def restore(self, snapshot: State) -> None:
        self._state = snapshot
