"""A Gymnasium game that is made to repeat from its seed, and checked at each step."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeGuard, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from robustbench_rl.envs import robots
from robustbench_rl.envs.base import GameSource, Repeats
from robustbench_rl.envs.gym_generators import generators_in, reseed, states_of
from robustbench_rl.envs.gym_ids import register_games
from robustbench_rl.envs.gym_snapshots import set_state, state_of
from robustbench_rl.envs.gym_wrappers import GymEnv, RewardRecorder, life_wrappers
from robustbench_rl.envs.names import OLD_ROBOTS
from robustbench_rl.envs.robot_steps import Robot, Steps, step_robots
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.seeds import derive
from robustbench_rl.user_code.generators import GlobalGenerators
from robustbench_rl.user_code.imports import as_users_error, user_code

_NEW_API = "Gymnasium's reset(seed=None, options=None) gives (obs, info), and step gives five values."


_WRAP = (
    "Write a factory that wraps it, and pass that as --env game.py:make. For MiniGrid: "
    "def make(): return ImgObsWrapper(gymnasium.make('MiniGrid-Empty-8x8-v0'))"
)


def make_registered(spec: gymnasium.envs.registration.EnvSpec) -> GymEnv:
    if spec.name + f"-v{spec.version}" in OLD_ROBOTS or "mujoco" in str(spec.entry_point):
        robots.require_mujoco(spec.id)
        robots.disable_mujoco_log_file()
    try:
        return gymnasium.make(spec, disable_env_checker=True)
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"Cannot make {spec.id}: {error}") from None
    except TypeError as error:
        if "must inherit from the gymnasium.Env" not in str(error) and "old gym" not in str(error).lower():
            raise
        raise UsageError(f"{spec.id} has the old Gym API. Subclass gymnasium.Env. {_NEW_API}") from None


def is_registered(make: object) -> TypeGuard[partial[GymEnv]]:
    return isinstance(make, partial) and make.func is make_registered


def comes_with_gymnasium(make: Callable[[], object]) -> bool:
    return is_registered(make) and str(make.args[0].entry_point).startswith("gymnasium.")


class SeededGame:
    """A Gymnasium game whose episodes depend on their seed alone, as far as that can be brought about.

    An episode is a whole game and its rewards are the game's own, whatever its wrappers make of them for training.
    """

    def __init__(self, name: str, source: GameSource, contact_forces: bool = True) -> None:
        self._contact_forces = contact_forces
        self._name, self.source, self.generators = name, source, GlobalGenerators(0)
        self.env = self._new_env()
        self.wrapped_reward = 0.0  # of the last step
        self.saw_other_reward = self.saw_other_sign = False  # from the wrappers than from the game
        self._info: dict[str, Any] = {}
        # See `_stepped_on_trust`. The trail holds the calls that would bring the game here again, or is None.
        self._is_trusted = source.repeats is Repeats.WITH_PRIVATE_GENERATORS and not source.has_masks
        self._trail: list[tuple[Callable[..., object], Any]] | None = None
        self._decoy = GlobalGenerators(0)

    def _new_env(self) -> GymEnv:
        if not comes_with_gymnasium(self.source.make):
            robots.disable_mujoco_log_file()
            register_games()
        is_plain = comes_with_gymnasium(self.source.make) and self.source.repeats is Repeats.AS_IT_IS
        with user_code(f"The game {self._name}", loading=True), nullcontext() if is_plain else self.generators.in_use():
            env = self.source.make()
        if not isinstance(env, gymnasium.Env):
            old = type(env).__module__.startswith("gym.") or any(k.__module__ == "gym.core" for k in type(env).__mro__)
            cause = "That has the old Gym API; shimmy can wrap it." if old else "It must be one gymnasium.Env."
            raise UsageError(f"{self._name} gave a {type(env).__name__}. {cause}")
        try:
            flat = env.observation_space.is_np_flattenable
        except NotImplementedError:
            flat = False
        if not flat:
            kind = type(env.observation_space).__name__
            raise UsageError(f"{self._name} observes a {kind} that is not a fixed number of values. {_WRAP}")
        self.instabilities = robots.instability_counters(env.unwrapped)
        if not self._contact_forces and robots.has_old_physics(ant := cast(Any, env.unwrapped)):
            ant.drop_contact_forces()
        if self.source.has_known_rules:
            self.robot = Robot(env)
        self._is_new, self._has_other_physics = True, False
        return env

    def reset(self, seed: int) -> Any:
        if self.source.repeats != Repeats.AS_IT_IS:
            self.generators = GlobalGenerators(derive(seed, "game"))
        if self.source.repeats == Repeats.IF_MADE_ANEW or self._has_other_physics:
            self.env.close()
            self.env = self._new_env()
        if self._is_new:  # only now, so that a fingerprint is of the game as the user made it
            self._recorder, self._life_wrappers, self._is_new = (
                RewardRecorder.beneath(self.env),
                life_wrappers(self.env),
                False,
            )
        if self._recorder:
            self._recorder.collect()
        for wrapper in self._life_wrappers:
            wrapper.was_real_done = True
        answer = self._call(lambda: self.env.reset(seed=seed))
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
            raise UsageError(f"{self._name} has the old Gym API: its reset gives no info. {_NEW_API}")
        obs, self._info = answer
        self._trail = [(SeededGame.reset, seed)] if self._is_trusted else None
        return obs

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        if self.source.has_known_rules:
            (obs,), (reward,), (terminated,), (truncated,) = step_games([self], action[None])
            return obs, reward, terminated, truncated
        self._trail = None
        return self._step(action)

    def _step(self, action: Any, on_trust: bool = False) -> tuple[Any, float, bool, bool]:
        answer = self._call(self.env.step, action, on_trust=on_trust)
        if len(answer) != 5:
            raise UsageError(f"{self._name} has the old Gym API: its step gives {len(answer)} values. {_NEW_API}")
        self.refuse_instability(self.instabilities)
        obs, reward, terminated, truncated, self._info = answer
        if not isinstance(reward, float):
            with user_code(f"Reading the reward of {self._name}"):
                reward = float(np.asarray(reward).item())
        self.wrapped_reward = reward = float(reward)
        if self._recorder:
            if terminated and self._life_wrappers and not (truncated or self._recorder.is_over):
                (obs, self._info), terminated = self._call(self.env.reset, on_trust=on_trust), False
            reward = self._recorder.collect()
            self.saw_other_reward |= not math.isclose(reward, self.wrapped_reward, rel_tol=1e-5)
            self.saw_other_sign |= self.wrapped_reward != 0 and reward * self.wrapped_reward <= 0
        if not abs(reward) + abs(self.wrapped_reward) < 1e100:
            raise UsageError(f"{self._name} gave a reward that is not a finite number: {self.wrapped_reward}.")
        return obs, reward, bool(terminated), bool(truncated)

    def change_physics(self, mass: float, friction: float) -> None:
        if (mass, friction) != (1, 1):
            robots.scale_physics(self.env.unwrapped, mass, friction)
            self._has_other_physics, self._trail = True, None
            if self.source.has_known_rules:
                self.robot = Robot(self.env)

    def refuse_instability(self, counters: NDArray[np.int32] | None) -> None:
        if counters is not None and counters.any():
            raise RunError(f"The simulation of {self._name} became unstable, so no episode in play was scored.")

    @property
    def has_masks(self) -> bool:
        """Whether it rules actions out. Gymnasium's own Taxi gives a mask too, but only as a hint."""
        is_hint = type(self.env.unwrapped).__module__.startswith("gymnasium.")
        offered = self.env.has_wrapper_attr("action_masks") or ("action_mask" in self._info and not is_hint)
        return offered and isinstance(self.env.action_space, spaces.Discrete)

    def allowed_actions(self) -> NDArray[np.bool_]:
        """The action mask, from sb3-contrib's `action_masks()` or from the `action_mask` in the last info."""
        if self.env.has_wrapper_attr("action_masks"):
            mask = self._call(self.env.get_wrapper_attr("action_masks"))
        elif (mask := self._info.get("action_mask")) is None:
            raise UsageError(
                f"The agent plays with action masks, and {self._name} has no method action_masks(). Pass a function "
                "that wraps the game as in training, with --env file.py:function."
            )
        return np.asarray(mask, bool).ravel()

    def snapshot(self) -> Any:
        """Any game of the same source that has been reset can restore it."""
        if self.source.has_known_rules:
            return robots.physics_of(self.robot.game), [clock._elapsed_steps for clock in self.robot.clocks]
        return state_of(self.env, self._info if self.source.has_masks else {}), self.generators.snapshot()

    def restore(self, snapshot: Any) -> None:
        if self.source.has_known_rules:
            robots.set_physics(self.robot.game, snapshot[0])
            for clock, steps in zip(self.robot.clocks, snapshot[1], strict=True):
                clock._elapsed_steps = steps
        else:
            self._info, self.generators = set_state(self.env, snapshot[0]), GlobalGenerators.restored(snapshot[1])
            self._trail = [(SeededGame.restore, snapshot)] if self._is_trusted else None

    def draws_so_far(self) -> object:
        """It changes with each random number that the game draws."""
        return None if self.source.has_known_rules else (states_of(generators_in(self.env)), self.generators.snapshot())

    def redraw(self, seed: int) -> None:
        if self.source.has_known_rules:  # they draw only at the reset
            return
        self.generators = GlobalGenerators(derive(seed, "game"))
        reseed(generators_in(self.env), seed)
        if self._trail:
            self._trail.append((SeededGame.redraw, seed))

    def _step_on_trust(self, action: Any) -> tuple[Any, float, bool, bool]:
        """A step without the game's own global generators. If it draws from others, call `_play_again`."""
        assert self._trail
        self._trail.append((SeededGame.step, copy.copy(action)))  # the game may write to it
        return self._step(action, on_trust=True)

    def _play_again(self) -> Any:
        """Repeats the trail with its own global generators, as it will play from now on. Gives the last step."""
        assert self._trail
        self._is_trusted = False
        return [call(self, argument) for call, argument in self._trail][-1]

    def _call(self, call: Callable[..., Any], *arguments: Any, on_trust: bool = False) -> Any:
        try:
            if on_trust or self.source.repeats is Repeats.AS_IT_IS:
                return call(*arguments)
            with self.generators.in_use():
                return call(*arguments)
        except Exception as theirs:
            error, cause = as_users_error(theirs, f"The game {self._name}"), str(theirs)
            if "unexpected keyword argument 'seed'" in cause or "keyword argument 'options'" in cause:
                raise UsageError(f"{self._name} has the old Gym API: its reset lacks an argument. {_NEW_API}") from None
            if "(expected 5, got 4)" in cause or "values to unpack (expected 2" in cause:
                raise UsageError(f"{error}. That looks like the old Gym API. {_NEW_API}") from None
            raise error from (theirs.__cause__ if error is theirs else theirs)

    def close(self) -> None:
        self.env.close()


def nearest_allowed(action: int, allowed: NDArray[np.bool_]) -> int:
    """The first allowed action from this one on. It serves players that ignore the game."""
    return (action + int(np.roll(allowed, -action).argmax())) % len(allowed)


def step_games(games: Sequence[SeededGame], actions: Any) -> Steps:
    """One step of each. They are of one source, and observe arrays."""
    if not games[0].source.has_known_rules:
        if all(game._trail for game in games):
            return _stepped_on_trust(games, actions)
        return _gathered(map(SeededGame.step, games, actions))
    found = step_robots([game.robot for game in games], actions)
    games[0].refuse_instability(np.array([game.instabilities for game in games]))
    for game, reward in zip(games, found.reward, strict=True):
        game.wrapped_reward = reward
    return found


def _stepped_on_trust(games: Sequence[SeededGame], actions: Any) -> Steps:
    """Switching to a game's own global generators takes longer than many a step, and few games draw from them.

    So all these games step under one decoy. If one does draw, they play their episodes again, each with its own.
    """
    decoy = games[0]._decoy
    with decoy.in_use():
        steps = _gathered(map(SeededGame._step_on_trust, games, actions))
    if not decoy.were_drawn_from():
        return steps
    return _gathered(map(SeededGame._play_again, games))


def _gathered(steps: Iterable[tuple[Any, float, bool, bool]]) -> Steps:
    return Steps(*zip(*((np.array(obs), *rest) for obs, *rest in steps), strict=True))
