"""Finding a Gymnasium game, and playing a few steps of it for what would make its results wrong."""

import inspect
import logging
import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator
from numpy.typing import NDArray

from robustbench_rl.envs import robots
from robustbench_rl.envs.base import GameSource, Repeats
from robustbench_rl.envs.gym_generators import generators_in, reseed, states_of
from robustbench_rl.envs.gym_ids import old_robot, register_games
from robustbench_rl.envs.gym_wrappers import (
    GymEnv,
    RewardRecorder,
    life_wrappers,
    names_of_wrappers,
    observation_statistics,
    wrappers_of,
)
from robustbench_rl.envs.names import OLD_ROBOTS
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.seeds import derive
from robustbench_rl.user_code.fingerprints import fingerprint, with_probe
from robustbench_rl.user_code.generators import GlobalGenerators
from robustbench_rl.user_code.imports import import_module, is_reference, is_users_module, look_up, portable, user_code

log = logging.getLogger(__name__)

_PROBED_STEPS = 200
_NEW_API = "Gymnasium's reset(seed=None, options=None) gives (obs, info), and step gives five values."
_WRAP = (
    "Write a factory that wraps it, and pass that as --env game.py:make. For MiniGrid: "
    "def make(): return ImgObsWrapper(gymnasium.make('MiniGrid-Empty-8x8-v0'))"
)


def name_of(factory: Callable[[], object]) -> str:
    """A live function's, as `--env` would name it if that is possible."""
    name = getattr(factory, "__qualname__", "")
    with suppress(TypeError, OSError):
        if name.isidentifier() and Path(file := inspect.getfile(factory)).is_file() and file.endswith(".py"):
            return portable(f"{file}:{name}")
    return f"<{getattr(factory, '__name__', type(factory).__name__).strip('<>')}>"


def find_source(env_id: str, factory: Callable[[], object] | None = None) -> GameSource:
    """Find a game, and play a few steps to see how it behaves. It is never cached, since its code may have changed."""
    if factory is None and env_id.startswith("<"):
        raise UsageError(f"The game {env_id} was a function in another program. Pass it again as env=.")
    register_games()
    make = factory or (look_up(env_id)[0] if is_reference(env_id) else _registered(env_id))
    registered = _is_registered(make)
    source = GameSource(make, Repeats.WITH_PRIVATE_GENERATORS)
    with closing(SeededGame(env_id, source)) as game:
        # A robot's attributes hold the path of its XML file, so a library's game is known only by how it plays.
        is_from_a_library = _comes_with_gymnasium(make) or env_id in OLD_ROBOTS
        found = {} if is_from_a_library else fingerprint((None if registered else make, game.env))
        _probe(game, 0)
        source = replace(source, has_masks=game.has_masks, reshaped_by=_reshaping_wrappers(env_id, game))
        source = replace(source, observation_space=game.env.observation_space, action_space=game.env.action_space)
        if robots.has_old_physics(robot := game.env.unwrapped):
            source = replace(source, has_old_physics=True, is_old_ant=hasattr(robot, "drop_contact_forces"))
    with closing(SeededGame(env_id, source)) as game:
        first, statistics = _probe(game, 0), observation_statistics(game.env)
        source = replace(source, drew_in_steps=_draws_in_steps(game))
        users = is_users_module(type(game.env.unwrapped).__module__) or not registered
        if not (users or game.generators.were_drawn_from()):
            source = replace(source, repeats=Repeats.AS_IT_IS)
        _probe(game, 1)
        with closing(SeededGame(env_id, source)) as other:
            repeats = _probe(game, 0) == first == _probe(other, 0)
        running = [name for name, values in observation_statistics(game.env).items() if values != statistics.get(name)]
    if running and not repeats:
        raise UsageError(
            f"{env_id} has {running[0]}, whose statistics change as it is played. So the agent would not see what it "
            "was trained on. Give the wrapper the statistics from the end of training, and stop it from updating "
            "them. For Gymnasium's: set obs_rms.mean and obs_rms.var, and update_running_mean = False."
        )
    if not repeats:
        source = replace(source, repeats=Repeats.IF_MADE_ANEW)
        with closing(SeededGame(env_id, source)) as game:
            if (first := _probe(game, 0)) != _probe(game, 0):
                log.warning(f"{env_id} ignores its seed, so its rows will not repeat. Draw only from self.np_random.")
                return replace(source, repeats=Repeats.NEVER, fingerprint=found)
    return replace(source, fingerprint=with_probe(found, first, 1e-6))


def _reshaping_wrappers(env_id: str, game: "SeededGame") -> str | None:
    """The names of the wrappers, if they were seen to pay where the game does not. That may be shaping, or the task."""
    names = ", ".join(names_of_wrappers(game.env))
    maps_rewards = any(isinstance(each, gymnasium.RewardWrapper) for each in wrappers_of(game.env))
    if game.saw_other_sign and not maps_rewards:
        return names
    if game.saw_other_reward:
        log.info(f"The wrappers of {env_id} ({names}) change its rewards. Returns are sums of the game's own.")
    return None


def _registered(env_id: str) -> Callable[[], object]:
    """What makes a registered game. It includes the registration, which a worker process may lack."""
    if env_id in OLD_ROBOTS:
        return partial(_make, old_robot(env_id))
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module)
    try:
        spec = gymnasium.spec(name)
        if isinstance(spec.entry_point, str) and is_users_module(spec.entry_point.split(":")[0]):
            with user_code(env_id, loading=True):
                creator: Any = load_env_creator(spec.entry_point)
            spec = replace(spec, entry_point=creator)
    except gymnasium.error.Error as error:
        raise UsageError(f"Cannot make {env_id}: {error}") from None
    return partial(_make, spec)


def _make(spec: gymnasium.envs.registration.EnvSpec) -> GymEnv:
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


def _is_registered(make: object) -> TypeGuard[partial[GymEnv]]:
    return isinstance(make, partial) and make.func is _make


def _comes_with_gymnasium(make: Callable[[], object]) -> bool:
    return _is_registered(make) and str(make.args[0].entry_point).startswith("gymnasium.")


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

    def _new_env(self) -> GymEnv:
        if not _comes_with_gymnasium(self.source.make):
            robots.disable_mujoco_log_file()
            register_games()
        with user_code(f"The game {self._name}", loading=True), self.generators.in_use():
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
        self._instabilities = robots.instability_counters(env.unwrapped)
        if not self._contact_forces and robots.has_old_physics(ant := cast(Any, env.unwrapped)):
            ant.drop_contact_forces()
        self._is_new = True
        return env

    def reset(self, seed: int) -> Any:
        if self.source.repeats != Repeats.AS_IT_IS:
            self.generators = GlobalGenerators(derive(seed, "game"))
        if self.source.repeats == Repeats.IF_MADE_ANEW:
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
        return obs

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        answer = self._call(lambda: self.env.step(action))
        if len(answer) != 5:
            raise UsageError(f"{self._name} has the old Gym API: its step gives {len(answer)} values. {_NEW_API}")
        if self._instabilities is not None and self._instabilities.any():
            raise RunError(f"The simulation of {self._name} became unstable, so no episode in play was scored.")
        obs, reward, terminated, truncated, self._info = answer
        if not isinstance(reward, float):
            with user_code(f"Reading the reward of {self._name}"):
                reward = float(np.asarray(reward).item())
        self.wrapped_reward = reward = float(reward)
        if self._recorder:
            if terminated and self._life_wrappers and not (truncated or self._recorder.is_over):
                (obs, self._info), terminated = self._call(self.env.reset), False
            reward = self._recorder.collect()
            self.saw_other_reward |= not math.isclose(reward, self.wrapped_reward, rel_tol=1e-5)
            self.saw_other_sign |= self.wrapped_reward != 0 and reward * self.wrapped_reward <= 0
        if not abs(reward) + abs(self.wrapped_reward) < 1e100:
            raise UsageError(f"{self._name} gave a reward that is not a finite number: {self.wrapped_reward}.")
        return obs, reward, bool(terminated), bool(truncated)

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

    def redraw(self, seed: int) -> None:
        self.generators = GlobalGenerators(derive(seed, "game"))
        reseed(generators_in(self.env), seed)

    def _call(self, call: Callable[[], Any]) -> Any:
        try:
            with user_code(f"The game {self._name}"):
                if self.source.repeats == Repeats.AS_IT_IS:
                    return call()
                with self.generators.in_use():
                    return call()
        except RunError as error:
            cause = str(error.__cause__)
            if "unexpected keyword argument 'seed'" in cause or "keyword argument 'options'" in cause:
                raise UsageError(f"{self._name} has the old Gym API: its reset lacks an argument. {_NEW_API}") from None
            if "(expected 5, got 4)" in cause or "values to unpack (expected 2" in cause:
                raise UsageError(f"{error}. That looks like the old Gym API. {_NEW_API}") from None
            raise

    def close(self) -> None:
        self.env.close()


def _probe(game: SeededGame, seed: int) -> list[float]:
    """One number for each observation and reward of some random play."""
    space, rng, found = game.env.observation_space, np.random.default_rng(seed), list[float]()
    weights = np.random.default_rng(0).standard_normal(spaces.flatdim(space))
    obs, reward, ended = game.reset(seed), 0.0, False
    for step in range(_PROBED_STEPS):
        with user_code("Reading an observation by the game's observation_space", loading=True):
            found += [float(np.nan_to_num(np.sum(np.asarray(spaces.flatten(space, obs)) * weights))), reward]
        if ended:
            obs, reward, ended = game.reset(seed + 2 * step), 0.0, False
        elif (action := random_action(game, rng)) is None:
            break
        else:
            obs, reward, *ends = game.step(action)
            reward = game.wrapped_reward if game.source.reshaped_by else reward
            ended = any(ends)
    return found


def random_action(game: SeededGame, rng: np.random.Generator) -> Any:
    """A random action, or None if we do not support the game's kind of action."""
    actions = game.env.action_space
    if isinstance(actions, spaces.Discrete):
        action = int(rng.integers(actions.n))
        return int(actions.start) + (nearest_allowed(action, game.allowed_actions()) if game.has_masks else action)
    if isinstance(actions, spaces.Box):
        return rng.uniform(-1, 1, actions.shape).clip(actions.low, actions.high).astype(actions.dtype)
    return None


def nearest_allowed(action: int, allowed: NDArray[np.bool_]) -> int:
    """The first allowed action from this one on. It serves players that ignore the game."""
    return (action + int(np.roll(allowed, -action).argmax())) % len(allowed)


def _draws_in_steps(game: SeededGame) -> bool:
    """Whether the game draws random numbers after its reset, in one episode of random play."""
    rng, outside = np.random.default_rng(0), game.generators
    game.reset(0)
    game.redraw(0)
    generators = generators_in(game.env)
    before = states_of(generators)
    for _ in range(_PROBED_STEPS):
        if (action := random_action(game, rng)) is None or any(game.step(action)[2:]):
            break
    drew = game.generators.were_drawn_from() or states_of(generators) != before
    game.generators = outside
    return drew
