"""Gymnasium ids for our own games and for the old robots, so that a user's factory can make and wrap them."""

from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec as GymSpec
from numpy.typing import NDArray

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.catch import Catch
from robustbench_rl.envs.names import OLD_ROBOTS
from robustbench_rl.envs.pushblock import SIZE, PushBlock

NAMESPACE = "robustbench_rl"
Picture = NDArray[Any]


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
        GymSpec(f"{NAMESPACE}/PushBlock-v0", f"{__name__}:PushBlockEnv"),
        *(old_robot(f"{NAMESPACE}/{env_id}") for env_id in OLD_ROBOTS),
        *(old_robot(env_id) for env_id in OLD_ROBOTS if not _is_makeable(env_id)),
    ]
    gymnasium.registry.update({spec.id: spec for spec in ours})


def _is_makeable(env_id: str) -> bool:
    spec = gymnasium.registry.get(env_id)
    return spec is not None and isinstance(spec.entry_point, str) and not spec.entry_point.startswith("gymnasium.")


class PushBlockEnv(gymnasium.Env[Picture, np.int64]):
    """Observations are uint8, channels last. `shaping` weighs the change in potential that is added to the reward.

    `info` holds `true_reward` and `is_success`, which shaping does not touch.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012  (as Gymnasium declares it)

    def __init__(self, *, extra_inputs: bool = False, shaping: float = 0.0, render_mode: str | None = None) -> None:
        self._game = PushBlock(EnvSpec(id="PushBlock:extras" if extra_inputs else "PushBlock"))
        self._shaping, self.render_mode = shaping, render_mode
        self.action_space = spaces.Discrete(self._game.actions)
        self.observation_space = spaces.Box(0, 255, (SIZE, SIZE, self._game.obs_shape[0]), np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Picture, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        self._obs = self._game.reset(int(self.np_random.integers(2**62)) if seed is None else seed).transpose(1, 2, 0)
        return self._obs, {}

    def step(self, action: np.int64) -> tuple[Picture, float, bool, bool, dict[str, Any]]:
        before = self._game.potential()
        obs, reward, solved, *_ = self._game.step(int(action))
        self._obs, self._steps = obs.transpose(1, 2, 0), self._steps + 1
        shaped = reward + self._shaping * (self._game.potential() - before)
        out_of_time = not solved and self._steps >= self._game.max_steps
        return self._obs, shaped, solved, out_of_time, {"true_reward": reward, "is_success": solved}

    def render(self) -> Any:
        return self._obs[..., :3] if self.render_mode == "rgb_array" else None
