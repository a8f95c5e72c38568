"""The games that a learner plays: side by side, each starting over when it ends."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robustbench_rl import seeds
from robustbench_rl.accel.emulator_processes import open_envs
from robustbench_rl.envs.base import EnvSpec, Observation, Step
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import EnvInfo, describe
from robustbench_rl.learning.normalising import RunningNormaliser
from robustbench_rl.play.episodes import Episode, step_together
from robustbench_rl.spaces.base import Action
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.ledger import Ledger, TimeStep

_LONGEST_HOLD = 100  # steps
_STEPS_FROM_A_START = 150  # by then the agent has failed, or is back among the states of other episodes


class Start(NamedTuple):
    """A state in the midst of an episode."""

    snapshot: Any
    obs: Observation
    length: int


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
        starts: Sequence[Start] = (),
    ) -> None:
        self._starts, self._began_midway = starts, [False] * count
        self._open = ExitStack()
        self._envs = self._open.enter_context(open_envs(spec, count, emulator_processes, here_too))
        self._spec, self._settings, self._rng = spec, settings, rng
        self._max_steps = settings.max_steps or self._envs[0].max_steps
        self._in_play: dict[int, Episode] = {}
        self._potentials = [0.0] * count
        self.actions, self.action_space = self._envs[0].actions, self._envs[0].action_space
        self._normaliser = normaliser
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=20)
        self.obs = np.stack([self.reset(index) for index in range(count)])
        if normaliser:
            self.obs = normaliser(self.obs)
        self._smoothing = _Smoothing(describe(spec), settings.smooth, count, rng) if settings.smooth else None
        if self._smoothing:
            self.obs = self._smoothing.added_to(self.obs)

    def reset(self, index: int, seed: int | None = None) -> Observation:
        env = self._envs[index]
        seed = draw_seed(self._spec, self._settings, self._rng) if seed is None else seed
        self._in_play[index] = episode = Episode(env, [seed], env.reset(seed), self._max_steps)
        self._began_midway[index] = bool(self._starts) and self._rng.random() < self._settings.start_share
        if self._began_midway[index]:
            snapshot, episode.obs, episode.length = self._starts[int(self._rng.integers(len(self._starts)))]
            episode.max_steps = min(episode.length + _STEPS_FROM_A_START, episode.max_steps)
            env.restore(snapshot)
            env.redraw(seed)
        self._potentials[index] = env.potential() if self._settings.shaping else 0.0
        return episode.obs

    def time_steps(self, eps: float) -> list[TimeStep]:
        return [
            TimeStep(episode.seeds[0], episode.length, eps, None, episode.ledger) for episode in self._in_play.values()
        ]

    def enter(self, ledgers: Sequence[Ledger]) -> None:
        for episode, ledger in zip(self._in_play.values(), ledgers, strict=True):
            episode.enter(ledger)

    def step_async(self, index: int, action: Action) -> None:
        """Lets a game that runs elsewhere start on the `step_one` that comes next."""
        self._envs[index].step_async(action)

    def step_one(self, index: int, action: Action) -> Step:
        """`truncated` includes the step limit. The game does not start over."""
        return self._for_learning(index, *step_together([self._in_play[index]], [action]))

    def _for_learning(self, index: int, step: Step) -> Step:
        env, episode, settings = self._envs[index], self._in_play[index], self._settings
        obs, reward, terminated, _, lost_life = step
        if episode.ended and not self._began_midway[index]:
            self.episodes += 1
            self.recent_returns.append(episode.total)
        reward = env.reward_to_learn_from(reward)
        if settings.shaping:  # Ng et al., 1999: a loop earns nothing, so it cannot be farmed
            before, self._potentials[index] = self._potentials[index], env.potential()
            reward += settings.shaping * (settings.gamma * self._potentials[index] - before)
        return Step(obs, reward, terminated, episode.truncated, lost_life)

    def step(self, actions: NDArray[Any]) -> Transitions:
        self.start_step(actions)
        return self.finish_step()

    def start_step(self, actions: NDArray[Any]) -> None:
        self._moves = list(enumerate(self.action_space.clipped(actions).tolist()))
        for move in self._moves:
            self.step_async(*move)

    def finish_step(self) -> Transitions:
        taken = step_together(list(self._in_play.values()), [action for _, action in self._moves])
        steps = [self._for_learning(index, step) for index, step in enumerate(taken)]
        next_obs = np.stack([step.obs for step in steps])
        ended = np.array([step.terminated or step.truncated for step in steps])
        self.obs = next_obs.copy()
        for index in np.flatnonzero(ended).tolist():
            self.obs[index] = self.reset(index)
        if self._normaliser:
            self._normaliser.add(self.obs.astype(np.float64))
            self.obs, next_obs = self._normaliser(self.obs), self._normaliser(next_obs)
        if self._smoothing:
            next_obs, self.obs = self._smoothing.after_step(next_obs, self.obs, ended)
        reward = np.array([step.reward for step in steps], np.float32)
        terminated = [step.terminated or (step.lost_life and self._settings.terminal_on_life_loss) for step in steps]
        return Transitions(reward, np.array(terminated), ended, next_obs)

    def close(self) -> None:
        self._open.close()


class _Smoothing:
    """The noise on each game's observation, as a `SmoothedPolicy` adds it: a stacked frame keeps its own."""

    def __init__(self, env: EnvInfo, sigma: float, games: int, rng: np.random.Generator) -> None:
        self._deviation, self._rng = np.float32(sigma / env.obs_range.eps_per_unit), rng
        self._noise = self._drawn((games, env.stacked, math.prod(env.obs_shape) // env.stacked))

    def _drawn(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self._deviation * self._rng.standard_normal(shape, np.float32)

    def added_to(self, obs: NDArray[Any]) -> NDArray[np.float32]:
        return to_tensor(obs).numpy() + self._noise.reshape(obs.shape)

    def after_step(self, next_obs: NDArray[Any], obs: NDArray[Any], ended: NDArray[np.bool_]) -> tuple[Any, Any]:
        """What the step led to, and what follows it once the games that `ended` have started over."""
        self._noise = np.concatenate([self._noise[:, 1:], self._drawn(self._noise[:, :1].shape)], 1)
        noisy = self.added_to(next_obs)
        self._noise[ended] = self._drawn(self._noise[ended].shape)
        return noisy, self.added_to(obs)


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
