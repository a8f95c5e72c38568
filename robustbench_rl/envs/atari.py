"""Atari games, driven through the emulator directly so that resets and snapshots are cheap."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
from ale_py import Action, ALEInterface, ALEState, LoggerMode, roms

from robustbench_rl.envs.atari_screens import PIPELINES, Image
from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.envs.names import atari_rom

FRAME_SKIP = 4
MAX_NOOPS = 30
STICKY_PROBABILITY = 0.25
_REPAINTING_FRAMES = 4
# The emulator's states leave out some of its video chip. In these games, whole evaluations showed no effect of that.
_EXACT_STATES = ("pong", "freeway")

# Loading a ROM takes as long as 500 steps, so closed environments hand their emulators on.
_idle: defaultdict[str, list[tuple[ALEInterface, ALEState]]] = defaultdict(list)


def _boot(rom: str) -> tuple[ALEInterface, ALEState]:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    ale = ALEInterface()
    ale.setInt("random_seed", 0)
    ale.setFloat("repeat_action_probability", 0.0)
    ale.loadROM(str(roms.get_rom_path(rom)))
    ale.reset_game()
    power_on = ale.cloneState()
    _switch_on(ale, power_on)  # the first time differs from all later ones
    return ale, power_on


def _switch_on(ale: ALEInterface, power_on: ALEState) -> None:
    """A state omits the screen. Unless that is repainted, games such as Qbert first show what was played last."""
    ale.restoreState(power_on)
    for _ in range(_REPAINTING_FRAMES):
        ale.act(Action.NOOP)
    ale.restoreState(power_on)


@dataclass(frozen=True)
class Snapshot:
    machine: bytes
    older_frames: bytes
    sticky: tuple[Action, str] | None
    frames: tuple[Image, ...] = field(compare=False)
    rng: dict[str, object] = field(compare=False)


class Atari(Env):
    """Sticky actions are drawn here, not by the emulator, whose generator a snapshot cannot rewind."""

    typical_steps = 2000

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec)
        self._rom = atari_rom(spec.id)
        self._pipeline = PIPELINES[spec.preprocessing or "bcl"]
        self._sticky = self.may_draw = spec.id.startswith("ALE/")
        self._renders = True
        self.seeds_converge = not self._sticky
        self.shares_steps = self.seeds_converge and self._rom in _EXACT_STATES
        self._ale, self._power_on = _idle[self._rom].pop() if _idle[self._rom] else _boot(self._rom)
        self._buttons = self._ale.getMinimalActionSet()
        if (spec.actions or 0) > len(self._buttons):
            self._buttons = self._ale.getLegalActionSet()
        self.actions = spec.actions or self._pipeline.actions.get(self._rom, len(self._buttons))
        self.action_names = tuple(button.name.lower() for button in self._buttons)
        self.obs_shape = (spec.frames or self._pipeline.obs_shape[0], *self._pipeline.obs_shape[1:])
        self.stacked = self.obs_shape[0]

    def reset(self, seed: int) -> Observation:
        self._rng = np.random.default_rng(seed)
        return self.start(_noops(self._rng))

    def start(self, noops: int) -> Observation:
        """Begin a game with a given number of idle emulator frames."""
        _switch_on(self._ale, self._power_on)
        self._held = Action.NOOP
        for _ in range(noops):
            self._ale.act(Action.NOOP)
        self._frames: tuple[Image, ...] = (self._pipeline.frame(self._screen(), self._rom),)
        self._begin_life(self._frames[0])
        return np.stack(self._frames)

    def _begin_life(self, frame: Image) -> float:
        reward = 0.0
        if self._pipeline.fire and Action.FIRE in self._buttons:
            for action in (1, 2):
                frame, earned = self._press(action)
                reward += earned
        older = np.zeros_like(frame) if self._pipeline.blank_start else frame
        self._frames = (*(older,) * (self.obs_shape[0] - 1), frame)
        return reward

    def step(self, action: int) -> Step:
        lives = self._ale.lives()
        frame, reward = self._press(action)
        self._frames = (*self._frames[1:], frame)
        lost_life = 0 < self._ale.lives() < lives
        if lost_life and self._pipeline.restarts_lives:
            frame, earned = self._press(0)
            reward += earned + self._begin_life(frame)
        return Step(np.stack(self._frames), reward, self._ale.game_over(with_truncation=False), lost_life=lost_life)

    def _press(self, action: int) -> tuple[Image, float]:
        reward, screens = 0, []
        for remaining in range(FRAME_SKIP, 0, -1):
            if not (self._sticky and self._rng.random() < STICKY_PROBABILITY):
                self._held = self._buttons[action]
            reward += self._ale.act(self._held)
            if self._renders and remaining <= self._pipeline.pooled:
                screens.append(self._screen())
        frame = self._pipeline.frame(reduce(np.maximum, screens), self._rom) if self._renders else self._frames[-1]
        return frame, float(reward)

    def redraw(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def disable_rendering(self) -> None:
        self._renders = False

    def _screen(self) -> Image:
        return self._ale.getScreenRGB() if self._pipeline.colour else self._ale.getScreenGrayscale()

    def upright(self, obs: Image) -> Image:
        return obs[-1:].swapaxes(1, 2) if self._pipeline.transposed else obs[-1:]

    def start_key(self, seed: int) -> Hashable:
        return seed if self._sticky else _noops(np.random.default_rng(seed))

    def snapshot(self) -> Snapshot:
        rng = dict(self._rng.bit_generator.state) if self._sticky else {}
        return Snapshot(
            machine=self._ale.cloneState().serialize(),
            older_frames=b"".join(frame.tobytes() for frame in self._frames[1:]),
            sticky=(self._held, repr(rng)) if self._sticky else None,
            frames=self._frames,
            rng=rng,
        )

    def restore(self, snapshot: Snapshot) -> None:
        self._ale.restoreState(ALEState(snapshot.machine))
        self._frames = snapshot.frames
        if snapshot.sticky:
            self._held = snapshot.sticky[0]
            self._rng.bit_generator.state = snapshot.rng

    def close(self) -> None:
        _idle[self._rom].append((self._ale, self._power_on))
        del self._ale


def _noops(rng: np.random.Generator) -> int:
    return int(rng.integers(1, MAX_NOOPS + 1))
