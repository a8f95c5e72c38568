"""The blind baseline: what a player scores without looking at the game."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from robustbench_rl import seeds
from robustbench_rl.envs.base import Env, EnvSpec
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.play.episodes import Episode
from robustbench_rl.spaces.base import Action

_TRIAL_STEPS = 5000  # shared among the players, each of which finishes at least one episode


@dataclass(frozen=True)
class BlindPlay:
    """A job that plays one blind baseline."""

    env: EnvSpec
    seeds: range
    max_steps: int

    def __call__(self) -> Iterator[tuple[float, ...]]:
        yield blind_returns(self.env, tuple(self.seeds), self.max_steps)

    @property
    def typical_steps(self) -> int:
        """The usual number of steps in all the episodes of the best blind player."""
        return len(self.seeds) * min(describe(self.env).typical_steps, self.max_steps)


@lru_cache(maxsize=16)
def blind_returns(spec: EnvSpec, chosen: tuple[int, ...], max_steps: int) -> tuple[float, ...]:
    """The returns on these seeds of the best of random play and each constant action.

    Where episodes are long, the best is chosen on the first few seeds.
    """
    with closing(make_env(spec)) as env:
        played: dict[Action | None, list[float]] = {action: [] for action in (None, *env.action_space.constants())}
        steps = 0
        for seed in chosen:
            if steps > _TRIAL_STEPS:
                best = max(played, key=lambda action: sum(played[action]))
                played = {best: played[best]}
            for action, returns in played.items():
                total, length = _play(env, action, seed, max_steps)
                returns.append(total)
                steps += length
    return tuple(max(played.values(), key=sum))


@lru_cache(maxsize=4096)
def random_return(spec: EnvSpec, seed: int, max_steps: int) -> float:
    """The return of uniformly random actions."""
    with closing(make_env(spec)) as env:
        return _play(env, None, seed, max_steps)[0]


def _play(env: Env, action: Action | None, seed: int, max_steps: int) -> tuple[float, int]:
    """The return and the length of an episode of one action, or without one of random actions."""
    rng, space = np.random.default_rng(seeds.derive(seed, "random player")), env.action_space
    env.disable_rendering()
    episode = Episode(env, [seed], env.reset(seed), max_steps)
    while not episode.ended:
        episode.step(space.random(rng) if action is None else action)
    return episode.total, episode.length
