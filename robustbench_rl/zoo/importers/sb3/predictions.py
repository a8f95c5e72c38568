"""Holding our actions against a live model's own `predict`, on real steps of the game."""

from contextlib import closing
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from robustbench_rl import seeds
from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.runner import Runner
from robustbench_rl.envs.base import Env, Observation
from robustbench_rl.envs.encoding import NEVER_VARIED
from robustbench_rl.envs.gym import Gym
from robustbench_rl.envs.registry import make_env
from robustbench_rl.errors import UsageError
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.user_code.imports import user_code
from robustbench_rl.zoo.importers.base import FACTORY_ADVICE
from robustbench_rl.zoo.model import Model

_STEPS = 100
_TOLERANCE = 2e-3  # for rounding, as a share of the scores' size


def check_against_predict(model: Model, live: Any, vec_normalize: Any) -> None:
    """A subclass may do more than its layers show. Random actions lead the game, so that the states vary."""
    rng, starts, ended = np.random.default_rng(0), iter(seeds.SELECTION), True
    with closing(make_env(model.env)) as env, torch.no_grad():
        runner = Runner(model.name, model.policy, env.obs_shape, env.action_space, torch.device("cpu"))
        for _ in range(_STEPS):
            if ended:
                obs, state, their_state = env.reset(next(starts)), runner.initial_state(1), None
            masks = {"action_masks": env.allowed} if isinstance(env, Gym) and env.spec.masks else {}
            with user_code(model.name, loading=True):
                shown = _as_theirs(env, obs, live.observation_space, vec_normalize)
                theirs, their_state = live.predict(shown, their_state, np.array([ended]), True, **masks)
            scores = runner.calls.scores(batch := to_tensor(obs[None]), state)
            ours, state = runner.act_unchecked(batch, state, Draws.keyed([(0,)]), scores)
            if env.action_space.choices:  # two actions may tie
                gap = float(scores.max() - scores[0, int(np.ravel(theirs)[0])])
            else:
                gap = float(np.abs(ours.numpy().ravel() - np.ravel(theirs)).max())
            if not gap <= _TOLERANCE * float(scores.nan_to_num(neginf=0).abs().max()) + 1e-6:
                raise UsageError(f"{model.name} chooses other actions than its layers do. {FACTORY_ADVICE}")
            obs, _, *ends = env.step(env.action_space.random(rng))
            ended = any(ends[:2])


def _as_theirs(env: Env, obs: Observation, space: spaces.Space[Any], vec_normalize: Any) -> Any:
    """The observation as the library's own wrappers would hand it to the policy."""
    if not isinstance(env, Gym):
        return obs
    own, normaliser = env.raw_obs, env.spec.normaliser
    if isinstance(space, spaces.Box) and not isinstance(env.space, spaces.Box):
        own = spaces.flatten(env.space, own)
    if normaliser is None:
        return own
    if vec_normalize is None or NEVER_VARIED in normaliser.deviation:
        flat = np.asarray(spaces.flatten(space, own))
        return spaces.unflatten(space, normaliser.repeated_to(len(flat)).encoding.encode(flat))
    if isinstance(space, spaces.Dict):
        return vec_normalize.normalize_obs(own)
    frames = np.reshape(own, (-1, *vec_normalize.obs_rms.mean.shape))
    return vec_normalize.normalize_obs(frames).reshape(space.shape)
