"""What random play shows of a game: observations to try a policy on, and which actions do the same thing."""

import hashlib
from collections.abc import Hashable, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustbench_rl import seeds
from robustbench_rl.envs.base import Env, EnvSpec
from robustbench_rl.envs.registry import make_env

_EVERY = 3
_TRIALS, _FIRST_STEPS = 3, 100


def random_frames(spec: EnvSpec, count: int) -> NDArray[Any]:
    return _played(spec, count).copy()


@lru_cache(maxsize=8)
def _played(spec: EnvSpec, count: int) -> NDArray[Any]:
    rng, starts, frames = np.random.default_rng(0), iter(seeds.SELECTION), []
    with closing(make_env(spec)) as env:
        ended = True
        for _ in range(count * _EVERY):
            if ended:
                obs = env.reset(next(starts))
            frames.append(obs)
            obs, _, terminated, truncated, _ = env.step(env.random_action(rng))
            ended = terminated or truncated
    return np.stack(frames[_EVERY - 1 :: _EVERY])


@lru_cache(maxsize=256)
def effects_of(spec: EnvSpec) -> tuple[int, ...]:
    """For each action, the number of its effect, counting from 0: as the spec declares, or else found by trial."""
    if spec.effects:
        return _numbered(spec.effects)
    with closing(make_env(spec)) as env:
        if not env.action_space.choices:
            return tuple(range(env.actions))
        effects = (0,) * env.actions
        # Most actions part within a few steps. Only those that still look alike play on to the end.
        for whole_episode, seed in product((False, True), seeds.SELECTION[:_TRIALS]):
            effects = _numbered(
                [
                    (effect, effects.count(effect) > 1 and _outcome(env, action, seed, whole_episode))
                    for action, effect in enumerate(effects)
                ]
            )
    return effects


def _numbered(marks: Sequence[Hashable]) -> tuple[int, ...]:
    return tuple(map(list(dict.fromkeys(marks)).index, marks))


def _outcome(env: Env, action: int, seed: int, whole_episode: bool) -> bytes:
    """All that is seen and earned when `action` takes half the steps of a random game."""
    digest, rng = hashlib.sha256(), np.random.default_rng(seed)
    steps = env.max_steps if whole_episode else _FIRST_STEPS
    env.reset(seed)
    for tried, other in zip(rng.random(steps) < 0.5, rng.integers(env.actions, size=steps), strict=True):
        obs, reward, terminated, truncated, _ = env.step(action if tried else int(other))
        digest.update(obs.tobytes() + repr(reward).encode())
        if terminated or truncated:
            if whole_episode:
                break
            env.reset(seed + _TRIALS)
    return digest.digest()
