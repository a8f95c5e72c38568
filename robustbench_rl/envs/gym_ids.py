"""Gymnasium ids for our own games and for the old robots, so that a user's factory can make and wrap them."""

from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec as GymSpec

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.catch import Catch
from robustbench_rl.envs.names import OLD_ROBOTS

NAMESPACE = "robustbench_rl"


class CatchEnv(gymnasium.Env[Any, np.int64]):
    """Observations are uint8, channels last."""

    def __init__(self) -> None:
        self._game = Catch(EnvSpec(id="Catch"))
        self.action_space = spaces.Discrete(self._game.actions)
        self.observation_space = spaces.Box(0, 255, (*self._game.obs_shape[1:], 1), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._game.reset(int(self.np_random.integers(2**62)) if seed is None else seed).transpose(1, 2, 0), {}

    def step(self, action: np.int64) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self._game.step(int(action))
        return obs.transpose(1, 2, 0), reward, terminated, truncated, {}


def old_robot(env_id: str) -> GymSpec:
    robot = env_id.rpartition("/")[2].partition("-")[0]
    return GymSpec(env_id, f"{__package__}.old_physics:{robot}", max_episode_steps=1000)


@cache
def register_games() -> None:
    """Gives our games and the old robots Gymnasium ids, such as `robustbench_rl/Catch-v0` and `Hopper-v3`.

    Gymnasium's own entries for the old robots only raise an error. One that another library has made to work stays.
    """
    ours = [
        GymSpec(f"{NAMESPACE}/Catch-v0", f"{__name__}:CatchEnv"),
        GymSpec(f"{NAMESPACE}/PushBlock-v0", f"{__package__}.pushblock_gym:PushBlockEnv"),
        *(old_robot(f"{NAMESPACE}/{env_id}") for env_id in OLD_ROBOTS),
        *(old_robot(env_id) for env_id in OLD_ROBOTS if not _is_makeable(env_id)),
    ]
    gymnasium.registry.update({spec.id: spec for spec in ours})


def _is_makeable(env_id: str) -> bool:
    spec = gymnasium.registry.get(env_id)
    return spec is not None and isinstance(spec.entry_point, str) and not spec.entry_point.startswith("gymnasium.")
