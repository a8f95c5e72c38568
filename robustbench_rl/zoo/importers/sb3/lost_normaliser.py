"""Whether a model that comes without a VecNormalize may have been trained behind one."""

from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.gym_games import SeededGame
from robustbench_rl.envs.gym_sources import random_action
from robustbench_rl.zoo.importers.sb3.layers import Sb3Agent
from robustbench_rl.zoo.importers.sb3.spaces import box_values

Rows = NDArray[np.float64]

_STEPS, _RESETS, _NEIGHBOURS = 1500, 400, 50
_ROOM = 4  # times the largest change in random play, since a trained agent moves faster
_ODD_ENTRIES = 0.1  # the share that may go beyond that


def why_normalised(agent: Sb3Agent, game: EnvSpec) -> str | None:
    """Why the model may have been trained behind a VecNormalize. None if it was not, or has never been trained."""
    last = agent.last_steps
    if last is None:
        return "is a policy alone, which does not show whether it was trained behind VecNormalize"
    if last.on_policy or not last.steps:  # only a VecNormalize sets this
        return None if last.original is None else "was trained behind VecNormalize"
    if last.shown is None or last.original is None:
        return "does not show whether it was trained behind VecNormalize"
    return None if _are_steps_of_the_game(agent, game) else "seems to have been trained behind VecNormalize"


def _are_steps_of_the_game(agent: Sb3Agent, game: EnvSpec) -> bool:
    """An off-policy model keeps two observations of each game. Without a VecNormalize, one followed the other.

    With one, they are the same observation before and after it. So we ask whether the game could have made that step.
    """
    assert agent.last_steps
    try:
        before, after = (
            box_values(agent.space, batch) for batch in (agent.last_steps.original, agent.last_steps.shown)
        )
    except (IndexError, KeyError, TypeError, ValueError):
        return False
    starts, changes, resets, low, high = _random_play(game)
    if before.shape != after.shape or before.shape[1] % len(low):
        return False
    before, after = before[:, -len(low) :], after[:, -len(low) :]  # the newest frame of a stack
    scale = starts.std(0) + 1e-9
    for earlier, later in zip(before, after, strict=True):
        nearest = np.abs((starts - earlier) / scale).sum(1).argsort()[:_NEIGHBOURS]
        room = _ROOM * np.maximum(changes[nearest].max(0), 0.05 * changes.max(0)) + 1e-6
        is_a_step = (np.abs(later - earlier) > room).mean() <= _ODD_ENTRIES
        left_the_space = ((later < low) | (later > high)).any() and ((starts >= low) & (starts <= high)).all()
        if left_the_space or not (is_a_step or _is_among(later, resets)):
            return False
    return True


def _random_play(game: EnvSpec) -> tuple[Rows, Rows, Rows, Rows, Rows]:
    """The observation before each step, the size of its change, some first observations, and the space's bounds."""
    rng, pairs = np.random.default_rng(0), []
    assert game.source
    with closing(SeededGame(game.id, game.source)) as played:
        space = played.env.observation_space

        def values(obs: Any) -> Rows:
            batch = {key: [part] for key, part in obs.items()} if isinstance(space, spaces.Dict) else [obs]
            return box_values(space, batch)[0]

        resets = [values(played.reset(seed)) for seed in range(_RESETS)]
        now = resets[-1]
        for step in range(_STEPS):
            obs, _, *ends = played.step(random_action(played, rng))
            pairs.append((now, values(obs)))
            now = values(played.reset(step)) if any(ends) else pairs[-1][1]
    parts = list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]
    low, high = (
        np.concatenate([getattr(part, end).ravel() for part in parts if isinstance(part, spaces.Box)])
        for end in ("low", "high")
    )
    starts, following = np.array(pairs).swapaxes(0, 1)
    return starts, np.abs(following - starts), np.array(resets), low - 1e-6, high + 1e-6


def _is_among(point: Rows, samples: Rows) -> bool:
    """Whether it lies about as near to one of them as the loneliest of them does to another."""
    from scipy.spatial.distance import cdist

    scale = samples.std(0) + 1e-6
    distances = cdist(np.vstack([point, samples]) / scale, samples / scale)
    return bool(distances[0].min() <= 1.5 * np.sort(distances[1:])[:, 1].max() + 1e-3)
