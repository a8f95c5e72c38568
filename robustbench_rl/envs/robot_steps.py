"""Hopper, Walker2d, HalfCheetah and Ant, stepped many at once. Gymnasium's own step takes as long as the physics.

These are Gymnasium's rules for -v4 and -v5, on arrays. They are used only after a trial has given the same bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from robustbench_rl.envs.gym_wrappers import GymEnv, wrappers_of

Values = NDArray[np.float64]
_KINDS = {f"{robot}_v{version}" for robot in ("hopper", "walker2d", "half_cheetah", "ant") for version in (4, 5)}
_IDLE_WRAPPERS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}
_MOST_SPEED = 10  # that Hopper and Walker2d observe


class Steps(NamedTuple):
    obs: Any
    reward: Sequence[float]
    terminated: Sequence[bool]
    truncated: Sequence[bool]


def kind_of(env: GymEnv) -> tuple[str, int] | None:
    """The robot's name and version, if it is one of Gymnasium's with nothing around it."""
    kinds = [kind for kind in type(env.unwrapped).__mro__ if kind.__module__ != f"{__package__}.old_physics"]
    name = kinds[0].__module__.removeprefix("gymnasium.envs.mujoco.")
    is_bare = all(type(each).__name__ in _IDLE_WRAPPERS for each in wrappers_of(env)) and env.render_mode is None
    is_patched = any(callable(value) for value in vars(env.unwrapped).values())
    return (name[:-3], int(name[-1])) if name in _KINDS and is_bare and not is_patched else None


class Robot:
    """Live views of one game's simulation."""

    def __init__(self, env: GymEnv) -> None:
        self.game = cast(Any, env.unwrapped)
        self.name, self.version = kind_of(env) or ("", 0)
        self.model, self.data = self.game.model, self.game.data
        self.controls, self.positions, self.speeds = self.data.ctrl, self.data.qpos, self.data.qvel
        is_ant = self.name == "ant"
        self.place = self.data.body(getattr(self.game, "_main_body", "torso")).xpos if is_ant else self.positions
        self.forces = self.data.cfrc_ext if is_ant and getattr(self.game, "_use_contact_forces", True) else None
        self.clocks = [each for each in wrappers_of(env) if type(each).__name__ == "TimeLimit"]


def step_robots(robots: Sequence[Robot], actions: NDArray[Any]) -> Steps:
    """The robots are of one game."""
    import mujoco

    first, game, truncated = robots[0], robots[0].game, [False] * len(robots)
    before, frames = np.array([robot.place[0] for robot in robots]), game.frame_skip
    for at, (robot, controls) in enumerate(zip(robots, actions.astype(np.float64), strict=True)):
        robot.controls[:] = controls
        mujoco.mj_step(robot.model, robot.data, frames)
        if robot.forces is not None:
            mujoco.mj_rnePostConstraint(robot.model, robot.data)
        for clock in robot.clocks:
            clock._elapsed_steps += 1
            truncated[at] |= clock._elapsed_steps >= clock._max_episode_steps
    positions, speeds = np.array([robot.positions for robot in robots]), np.array([robot.speeds for robot in robots])
    progress = (np.array([robot.place[0] for robot in robots]) - before) / game.dt
    healthy, ends = _healthy(first, positions, speeds), getattr(game, "_terminate_when_unhealthy", False)
    gain = getattr(game, "_forward_reward_weight", 1.0) * progress
    gain = gain + (healthy | (ends and first.version == 4)) * getattr(game, "_healthy_reward", 0.0)
    cost = game._ctrl_cost_weight * np.square(actions).sum(1)

    hidden = (2 if first.name == "ant" else 1) * game._exclude_current_positions_from_observation
    seen = [
        positions[:, hidden:],
        speeds.clip(-_MOST_SPEED, _MOST_SPEED) if first.name in ("hopper", "walker2d") else speeds,
    ]
    if first.forces is not None:
        forces = np.array([robot.forces for robot in robots]).clip(*game._contact_force_range).reshape(len(robots), -1)
        cost = cost + game._contact_cost_weight * np.square(forces).sum(1)
        if getattr(game, "_include_cfrc_ext_in_observation", True):
            seen.append(forces if first.version == 4 else forces[:, first.forces.shape[1] :])
    return Steps(np.concatenate(seen, 1), (gain - cost).tolist(), (~healthy & ends).tolist(), truncated)


def _healthy(robot: Robot, positions: Values, speeds: Values) -> NDArray[np.bool_]:
    game = robot.game
    if robot.name == "half_cheetah":
        return np.ones(len(positions), bool)
    if robot.name == "ant":
        return (game._healthy_z_range[0] <= positions[:, 2]) & (positions[:, 2] <= game._healthy_z_range[1])
    healthy = _between(positions[:, 1], *game._healthy_z_range) & _between(positions[:, 2], *game._healthy_angle_range)
    if robot.name == "hopper":
        healthy &= _between(np.concatenate([positions[:, 2:], speeds], 1), *game._healthy_state_range).all(1)
    return healthy


def _between(values: Values, low: float, high: float) -> NDArray[np.bool_]:
    return (low < values) & (values < high)
