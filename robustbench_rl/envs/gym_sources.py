"""Finding a Gymnasium game, and playing a few steps of it for what would make its results wrong."""

import inspect
import logging
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator

from robustbench_rl.envs import robots
from robustbench_rl.envs.base import GameSource, Repeats
from robustbench_rl.envs.names import OLD_ROBOTS
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.fingerprints import fingerprint, with_probe
from robustbench_rl.global_generators import GlobalGenerators
from robustbench_rl.seeds import derive
from robustbench_rl.user_code import import_module, is_reference, is_users_module, look_up, portable, user_code

log = logging.getLogger(__name__)

GymEnv = gymnasium.Env[Any, Any]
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
    """Never cached, since the user's code may have changed."""
    if factory is None and env_id.startswith("<"):
        raise UsageError(f"The game {env_id} was a function in another program. Pass it again as env=.")
    make = factory or (look_up(env_id)[0] if is_reference(env_id) else _registered(env_id))
    registered = _is_registered(make)
    source = GameSource(make, Repeats.WITH_OWN_GENERATORS)
    with closing(SeededGame(env_id, source)) as game:
        found = fingerprint((None if registered else make, game.env))
        first = _probe(game, 0)
        users = is_users_module(type(game.env.unwrapped).__module__) or not registered
        if not (users or game.generators.were_drawn_from()):
            source = replace(source, repeats=Repeats.AS_IT_IS)
        _probe(game, 1)
        with closing(SeededGame(env_id, source)) as other:
            repeats = _probe(game, 0) == first == _probe(other, 0)
    if not repeats:
        source = replace(source, repeats=Repeats.IF_MADE_ANEW)
        with closing(SeededGame(env_id, source)) as game:
            if (first := _probe(game, 0)) != _probe(game, 0):
                log.warning(f"{env_id} ignores its seed, so its rows will not repeat. Draw only from self.np_random.")
                return replace(source, repeats=Repeats.NEVER, fingerprint=found)
    return replace(source, fingerprint=with_probe(found, first, 1e-6))


def _registered(env_id: str) -> Callable[[], object]:
    """It carries the registration along, which a worker may lack."""
    if env_id in OLD_ROBOTS:
        entry_point = f"{__package__}.old_physics:{env_id.partition('-')[0]}"
        return partial(_make, gymnasium.envs.registration.EnvSpec(env_id, entry_point, max_episode_steps=1000))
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
    if spec.id in OLD_ROBOTS or "mujoco" in str(spec.entry_point):
        robots.require_mujoco(spec.id)
        robots.keep_out_of_the_working_folder()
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


def _is_gymnasiums_own(make: Callable[[], object]) -> bool:
    return _is_registered(make) and str(make.args[0].entry_point).startswith("gymnasium.")


class SeededGame:
    """A Gymnasium game whose episodes depend on their seed alone, as far as that can be brought about."""

    def __init__(self, name: str, source: GameSource) -> None:
        self._name, self._source, self.generators = name, source, GlobalGenerators(0)
        self.env = self._new_env()

    def _new_env(self) -> GymEnv:
        if not _is_gymnasiums_own(self._source.make):
            robots.keep_out_of_the_working_folder()
        with user_code(f"The game {self._name}", loading=True), self.generators.in_use():
            env = self._source.make()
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
        return env

    def reset(self, seed: int) -> Any:
        if self._source.repeats != Repeats.AS_IT_IS:
            self.generators = GlobalGenerators(derive(seed, "game"))
        if self._source.repeats == Repeats.IF_MADE_ANEW:
            self.env.close()
            self.env = self._new_env()
        answer = self._call(lambda: self.env.reset(seed=seed))
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
            raise UsageError(f"{self._name} has the old Gym API: its reset gives no info. {_NEW_API}")
        return answer[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool]:
        answer = self._call(lambda: self.env.step(action))
        if len(answer) != 5:
            raise UsageError(f"{self._name} has the old Gym API: its step gives {len(answer)} values. {_NEW_API}")
        if self._instabilities is not None and self._instabilities.any():
            raise RunError(f"The simulation of {self._name} became unstable, so no episode in play was scored.")
        obs, reward, terminated, truncated, _ = answer
        if not isinstance(reward, float):
            with user_code(f"Reading the reward of {self._name}"):
                reward = float(np.asarray(reward).item())
        if not abs(reward) < 1e100:
            raise UsageError(f"{self._name} gave a reward that is not a finite number: {reward}.")
        return obs, float(reward), bool(terminated), bool(truncated)

    def _call(self, call: Callable[[], Any]) -> Any:
        try:
            with user_code(f"The game {self._name}"):
                if self._source.repeats == Repeats.AS_IT_IS:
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
    actions, space = game.env.action_space, game.env.observation_space
    rng, found = np.random.default_rng(seed), list[float]()
    weights = np.random.default_rng(0).standard_normal(spaces.flatdim(space))
    obs, reward, ended = game.reset(seed), 0.0, False
    for step in range(_PROBED_STEPS):
        with user_code("Reading an observation by the game's observation_space", loading=True):
            found += [float(np.nan_to_num(np.sum(np.asarray(spaces.flatten(space, obs)) * weights))), reward]
        if ended:
            obs, reward, ended = game.reset(seed + 2 * step), 0.0, False
        elif isinstance(actions, spaces.Discrete):
            obs, reward, *ends = game.step(int(actions.start + rng.integers(actions.n)))
            ended = any(ends)
        elif isinstance(actions, spaces.Box):
            obs, reward, *ends = game.step(
                rng.uniform(-1, 1, actions.shape).clip(actions.low, actions.high).astype(actions.dtype)
            )
            ended = any(ends)
        else:
            break
    return found
