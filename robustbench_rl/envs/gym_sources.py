"""Finding a Gymnasium game, and playing a few steps of it for what would make its results wrong."""

import inspect
import logging
import pickle
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import load_env_creator

from robustbench_rl.envs import robots
from robustbench_rl.envs.base import GameSource, Repeats
from robustbench_rl.envs.gym_games import (
    SeededGame,
    comes_with_gymnasium,
    is_registered,
    make_registered,
    nearest_allowed,
)
from robustbench_rl.envs.gym_ids import old_robot, register_games
from robustbench_rl.envs.gym_wrappers import (
    names_of_wrappers,
    observation_statistics,
    wrappers_of,
)
from robustbench_rl.envs.names import OLD_ROBOTS
from robustbench_rl.envs.robot_steps import kind_of
from robustbench_rl.errors import UsageError
from robustbench_rl.user_code.fingerprints import fingerprint, with_probe
from robustbench_rl.user_code.imports import import_module, is_reference, is_users_module, look_up, portable, user_code

log = logging.getLogger(__name__)

_PROBED_STEPS, _STEPS_AFTER_SNAPSHOT = 200, 8
_LARGEST_SNAPSHOT = 250_000  # bytes
_REPEATING = (
    *(f"gymnasium.envs.{kind}." for kind in ("classic_control", "toy_text", "mujoco")),
    f"{__package__}.old_physics",
)
_well_known: dict[str, GameSource] = {}


def name_of(factory: Callable[[], object]) -> str:
    """A live function's, as `--env` would name it if that is possible."""
    name = getattr(factory, "__qualname__", "")
    with suppress(TypeError, OSError):
        if name.isidentifier() and Path(file := inspect.getfile(factory)).is_file() and file.endswith(".py"):
            return portable(f"{file}:{name}")
    return f"<{getattr(factory, '__name__', type(factory).__name__).strip('<>')}>"


def find_source(env_id: str, factory: Callable[[], object] | None = None) -> GameSource:
    """Find a game, and play a few steps to see how it behaves. A user's is never cached, since it may have changed."""
    if factory is None and env_id.startswith("<"):
        raise UsageError(f"The game {env_id} was a function in another program. Pass it again as env=.")
    register_games()
    make = factory or (look_up(env_id)[0] if is_reference(env_id) else _registered(env_id))
    if is_registered(make) and _is_well_known(spec := make.args[0]):
        if (key := repr(spec)) not in _well_known:
            _well_known[key] = _try_well_known(env_id, make)
        return _well_known[key]
    return _try_unknown(env_id, make)


def _is_well_known(spec: gymnasium.envs.registration.EnvSpec) -> bool:
    """Whether it is a game that repeats from its seed, and has no wrappers."""
    return str(spec.entry_point).startswith(_REPEATING) and not spec.additional_wrappers


def _try_well_known(env_id: str, make: Callable[[], object]) -> GameSource:
    with closing(SeededGame(env_id, source := GameSource(make, Repeats.AS_IT_IS))) as game:
        first = _probe(game, 0)
        source = replace(_as_seen(source, game), drew_in_steps=_draws_in_steps(game))
        return replace(_with_known_rules(env_id, source, game, first), fingerprint=with_probe({}, first, 1e-6))


def _as_seen(source: GameSource, game: SeededGame) -> GameSource:
    env = game.env
    source = replace(
        source, has_masks=game.has_masks, observation_space=env.observation_space, action_space=env.action_space
    )
    if robots.has_old_physics(env.unwrapped):
        return replace(source, has_old_physics=True, is_old_ant=hasattr(env.unwrapped, "drop_contact_forces"))
    return source


def _with_known_rules(env_id: str, source: GameSource, game: SeededGame, expected: list[float]) -> GameSource:
    if kind_of(game.env):
        quick = replace(source, has_known_rules=True)
        # The rules read Gymnasium's private attributes, which may change.
        with suppress(AttributeError, TypeError, ValueError), closing(SeededGame(env_id, quick)) as other:
            return quick if _probe(other, 0) == expected else source
    return source


def _try_unknown(env_id: str, make: Callable[[], object]) -> GameSource:
    registered = is_registered(make)
    source = GameSource(make, Repeats.WITH_PRIVATE_GENERATORS)
    with closing(SeededGame(env_id, source)) as game:
        # A robot's attributes hold the path of its XML file, so a library's game is known only by how it plays.
        is_from_a_library = comes_with_gymnasium(make) or env_id in OLD_ROBOTS
        found = {} if is_from_a_library else fingerprint((None if registered else make, game.env))
        _probe(game, 0)
        source = replace(_as_seen(source, game), reshaped_by=_reshaping_wrappers(env_id, game))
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
        source = _with_known_rules(env_id, source, game, first)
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
        return partial(make_registered, old_robot(env_id))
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
    return partial(make_registered, spec)


def _probe(game: SeededGame, seed: int) -> list[float]:
    """One number for each observation and reward of some random play."""
    space, rng, found = game.env.observation_space, np.random.default_rng(seed), list[float]()
    weights = np.random.default_rng(0).standard_normal(spaces.flatdim(space))
    obs, reward, ended = game.reset(seed), 0.0, False
    for step in range(_PROBED_STEPS):
        with user_code("Reading an observation by the game's observation_space", loading=True):
            found += [float((np.asarray(spaces.flatten(space, obs)) * weights).sum()), reward]
        if ended:
            obs, reward, ended = game.reset(seed + 2 * step), 0.0, False
        elif (action := random_action(game, rng)) is None:
            break
        else:
            obs, reward, *ends = game.step(action)
            reward = game.wrapped_reward if game.source.reshaped_by else reward
            ended = any(ends)
    return np.nan_to_num(found).tolist()


def random_action(game: SeededGame, rng: np.random.Generator) -> Any:
    """A random action, or None if we do not support the game's kind of action."""
    actions = game.env.action_space
    if isinstance(actions, spaces.Discrete):
        action = int(rng.integers(actions.n))
        return int(actions.start) + (nearest_allowed(action, game.allowed_actions()) if game.has_masks else action)
    if isinstance(actions, spaces.Box):
        return rng.uniform(-1, 1, actions.shape).clip(actions.low, actions.high).astype(actions.dtype)
    return None


def _draws_in_steps(game: SeededGame) -> bool:
    """Whether the game draws random numbers after its reset, in one episode of random play."""
    rng = np.random.default_rng(0)
    game.reset(0)
    before = game.draws_so_far()
    for _ in range(_PROBED_STEPS):
        if (action := random_action(game, rng)) is None or any(game.step(action)[2:]):
            break
    return game.draws_so_far() != before


def has_snapshots(env_id: str, source: GameSource) -> bool:
    """Whether a game that is restored, in itself and in another, was seen to go on exactly as it had."""
    if "snapshots" not in source.found_later:
        source.found_later["snapshots"] = False
        # Pickling runs the user's code, and may fail in any way.
        with (
            suppress(Exception),
            closing(SeededGame(env_id, source)) as one,
            closing(SeededGame(env_id, source)) as two,
        ):
            source.found_later["snapshots"] = source.repeats != Repeats.NEVER and _restores_exactly(one, two)
    return source.found_later["snapshots"]


def _restores_exactly(game: SeededGame, other: SeededGame) -> bool:
    def go_on(played: SeededGame, seed: int) -> list[Any]:
        rng, found = np.random.default_rng(seed), list[Any]()
        while len(found) < _STEPS_AFTER_SNAPSHOT and not (found and any(found[-1][2:])):
            obs, *rest = played.step(random_action(played, rng))
            found.append((np.asarray(spaces.flatten(played.env.observation_space, obs)).tobytes(), *rest))
        return found

    ended = True
    for seed in range(_PROBED_STEPS // _STEPS_AFTER_SNAPSHOT):
        if ended:
            game.reset(seed)
        other.reset(seed + 1)
        if len(pickle.dumps(snapshot := game.snapshot())) > _LARGEST_SNAPSHOT:
            return False
        expected = go_on(game, seed)
        for restored in (other, game):
            restored.restore(snapshot)
            if go_on(restored, seed) != expected:
                return False
        ended = any(expected[-1][2:])
    return True
