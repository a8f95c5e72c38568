"""The blind baseline: what a player scores without looking at the game."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from robustbench_rl import seeds
from robustbench_rl.envs.action_space import Action
from robustbench_rl.envs.base import Env, EnvSpec
from robustbench_rl.envs.registry import describe, make_env

_TRIAL_STEPS = 5000  # shared among the players, each of which finishes at least one episode


@dataclass(frozen=True)
class BlindPlay:
    """One baseline, as work for a worker."""

    env: EnvSpec
    seeds: range
    max_steps: int

    def __call__(self) -> Iterator[tuple[float, ...]]:
        yield blind_returns(self.env, tuple(self.seeds), self.max_steps)

    @property
    def typical_steps(self) -> int:
        """Of the best player's episodes together."""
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
    rng, total, length, ended = np.random.default_rng(seeds.derive(seed, "random player")), 0.0, 0, False
    space = env.action_space
    env.look_away()
    env.reset(seed)
    while not ended and length < max_steps:
        _, reward, terminated, truncated, _ = env.step(space.random(rng) if action is None else action)
        total, length, ended = total + reward, length + 1, terminated or truncated
    return total, length


def noise(values: Sequence[float], errors: float = 2) -> float:
    """How far their mean may lie from the true one: so many standard errors."""
    return errors * statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0


def beats(returns: Sequence[float], others: Sequence[float], errors: float = 2) -> bool:
    """Beyond noise, on the same seeds."""
    leads = [ours - theirs for ours, theirs in zip(returns, others, strict=True)]
    return statistics.fmean(leads) > noise(leads, errors)
