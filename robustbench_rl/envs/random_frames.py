"""Observations of random play, for trying a policy on."""

from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustbench_rl import seeds
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import make_env

_EVERY = 3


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
