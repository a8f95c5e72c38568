"""Which of a game's actions do the same thing."""

import hashlib
from contextlib import closing
from functools import cache

import numpy as np

from robustbench_rl import seeds
from robustbench_rl.envs.base import Env, EnvSpec
from robustbench_rl.envs.registry import make_env

_TRIALS, _STEPS = 3, 100


@cache
def effects_of(spec: EnvSpec) -> tuple[int, ...]:
    """For each action, the number of its effect, counting from 0: as the spec declares, or else found by trial."""
    marks: list[int | bytes] = list(spec.effects or ())
    if not marks:
        with closing(make_env(spec)) as env:
            marks = [_fingerprint(env, action) for action in range(env.actions)]
    distinct = list(dict.fromkeys(marks))
    return tuple(map(distinct.index, marks))


def _fingerprint(env: Env, action: int) -> bytes:
    """All that is seen and earned when `action` takes half the steps of the same random games."""
    digest = hashlib.sha256()
    for seed in seeds.SELECTION[:_TRIALS]:
        rng = np.random.default_rng(seed)
        env.reset(seed)
        for tried, other in zip(rng.random(_STEPS) < 0.5, rng.integers(env.actions, size=_STEPS), strict=True):
            obs, reward, terminated, truncated = env.step(action if tried else int(other))
            digest.update(obs.tobytes() + repr(reward).encode())
            if terminated or truncated:
                env.reset(seed + _TRIALS)
    return digest.digest()
