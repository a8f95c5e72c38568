"""Which of a game's actions do the same thing."""

import hashlib
from collections.abc import Hashable, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import product

import numpy as np

from robustbench_rl import seeds
from robustbench_rl.envs.action_space import Discrete
from robustbench_rl.envs.base import Env, EnvSpec
from robustbench_rl.envs.registry import make_env

_TRIALS, _FIRST_STEPS = 3, 100


@lru_cache(maxsize=256)
def effects_of(spec: EnvSpec) -> tuple[int, ...]:
    """For each action, the number of its effect, counting from 0: as the spec declares, or else found by trial."""
    if spec.effects:
        return _numbered(spec.effects)
    with closing(make_env(spec)) as env:
        if not isinstance(env.action_space, Discrete):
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
