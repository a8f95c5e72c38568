"""The games that a learner plays: side by side, each starting over when it ends."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustbench_rl import seeds
from robustbench_rl.accel.emulator_processes import open_envs
from robustbench_rl.envs.action_space import Action, Box
from robustbench_rl.envs.base import EnvSpec, Observation, Step
from robustbench_rl.envs.names import family
from robustbench_rl.training.normalising import RunningNormaliser
from robustbench_rl.training.settings.shared import Settings

_LONGEST_HOLD = 100  # steps


class Transitions(NamedTuple):
    """One step of every game."""

    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]  # no later reward counts towards this step's return
    ended: NDArray[np.bool_]  # the game is over or cut off, and starts again
    next_obs: NDArray[Any]  # what the action led to, even where a new episode has begun since


def draw_seed(spec: EnvSpec, settings: Settings, rng: np.random.Generator) -> int:
    """The seed, or the Procgen level, of one training episode."""
    levels = range(settings.start_level, settings.start_level + settings.levels)
    allowed = levels if family(spec.id) == "procgen" else seeds.TRAINING
    return int(rng.integers(allowed.start, allowed.stop))


class VectorEnv:
    """Transitions carry shaped rewards, and `recent_returns` true ones. `step` updates and applies a `normaliser`."""

    def __init__(
        self,
        spec: EnvSpec,
        count: int,
        settings: Settings,
        rng: np.random.Generator,
        emulator_processes: int = 0,
        normaliser: RunningNormaliser | None = None,
        here_too: bool = True,
    ) -> None:
        self._open = ExitStack()
        self._envs = self._open.enter_context(open_envs(spec, count, emulator_processes, here_too))
        self._spec, self._settings, self._rng = spec, settings, rng
        self._max_steps = settings.max_steps or self._envs[0].max_steps
        self._returns, self._lengths, self._potentials = [0.0] * count, [0] * count, [0.0] * count
        self.actions, self.action_space = self._envs[0].actions, self._envs[0].action_space
        self._normaliser = normaliser
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=20)
        self.obs = np.stack([self.reset(index) for index in range(count)])
        if normaliser:
            self.obs = normaliser(self.obs)

    def reset(self, index: int, seed: int | None = None) -> Observation:
        env = self._envs[index]
        obs = env.reset(draw_seed(self._spec, self._settings, self._rng) if seed is None else seed)
        self._returns[index], self._lengths[index] = 0.0, 0
        self._potentials[index] = env.potential() if self._settings.shaping else 0.0
        return obs

    def announce(self, index: int, action: Action) -> None:
        """Lets a game that runs elsewhere start on the `step_one` that comes next."""
        self._envs[index].announce(action)

    def step_one(self, index: int, action: Action) -> Step:
        """`truncated` includes the step limit. The game does not start over."""
        env, settings = self._envs[index], self._settings
        obs, reward, terminated, truncated, lost_life = env.step(action)
        self._returns[index] += reward
        self._lengths[index] += 1
        truncated = truncated or self._lengths[index] >= self._max_steps
        if terminated or truncated:
            self.episodes += 1
            self.recent_returns.append(self._returns[index])
        reward = env.reward_to_learn_from(reward)
        if settings.shaping:  # Ng et al., 1999: a loop earns nothing, so it cannot be farmed
            before, self._potentials[index] = self._potentials[index], env.potential()
            reward += settings.shaping * (settings.gamma * self._potentials[index] - before)
        return Step(obs, reward, terminated, truncated, lost_life)

    def step(self, actions: NDArray[Any]) -> Transitions:
        self.start_step(actions)
        return self.finish_step()

    def start_step(self, actions: NDArray[Any]) -> None:
        if isinstance(box := self.action_space, Box) and box.clips:
            actions = actions.clip(box.low, box.high)
        self._moves = list(enumerate(actions.tolist()))
        for move in self._moves:
            self.announce(*move)

    def finish_step(self) -> Transitions:
        steps = [self.step_one(*move) for move in self._moves]
        next_obs = np.stack([step.obs for step in steps])
        ended = np.array([step.terminated or step.truncated for step in steps])
        self.obs = next_obs.copy()
        for index in np.flatnonzero(ended).tolist():
            self.obs[index] = self.reset(index)
        if self._normaliser:
            self._normaliser.update(self.obs)
            self.obs, next_obs = self._normaliser(self.obs), self._normaliser(next_obs)
        reward = np.array([step.reward for step in steps], np.float32)
        terminated = [step.terminated or (step.lost_life and self._settings.terminal_on_life_loss) for step in steps]
        return Transitions(reward, np.array(terminated), ended, next_obs)

    def close(self) -> None:
        self._open.close()


class RandomActions:
    """Exploration that holds each random action for `repeat` steps on average.

    With `zeta`, the lengths follow a power law (Dabney et al., 2021): most are short, and a few are very long.
    """

    def __init__(self, envs: VectorEnv, repeat: float, rng: np.random.Generator, zeta: float = 0) -> None:
        self._actions, self._repeat, self._rng = envs.actions, repeat, rng
        self._draw_lengths: Callable[[int], Any] = partial(rng.geometric, 1 / repeat)
        if zeta:
            lengths = np.arange(1, _LONGEST_HOLD + 1)
            chances = lengths**-zeta / (lengths**-zeta).sum()
            self._draw_lengths, self._repeat = partial(rng.choice, lengths, p=chances), float(lengths @ chances)
        self._held, self._held_for = np.zeros((2, len(envs.obs)), np.int64)

    def draw(self, share: float) -> NDArray[np.int64]:
        """An action for `share` of the games in the long run, and -1 for the others."""
        count, rng = len(self._held), self._rng
        chance = share / (share + self._repeat * (1 - share))  # of starting to hold one
        starts = (self._held_for == 0) & (rng.random(count) < chance)
        self._held[starts] = rng.integers(self._actions, size=count)[starts]
        self._held_for[starts] = self._draw_lengths(count)[starts]
        action = np.where(self._held_for > 0, self._held, -1)
        self._held_for = np.maximum(self._held_for - 1, 0)
        return action
