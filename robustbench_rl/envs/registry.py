"""Making environments from their descriptions."""

from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

from robustbench_rl.envs.base import Env, EnvSpec
from robustbench_rl.envs.encoding import Encoding, RawForm
from robustbench_rl.envs.names import OLD_ROBOTS, canonical, family
from robustbench_rl.envs.robots import require_mujoco
from robustbench_rl.errors import UsageError
from robustbench_rl.spaces.base import ActionSpace
from robustbench_rl.spaces.observations import ObservationRange

# By name, so that a run imports only the emulator that it needs.
FAMILIES = {
    "atari": "robustbench_rl.envs.atari:Atari",
    "catch": "robustbench_rl.envs.catch:Catch",
    "gymnasium": "robustbench_rl.envs.gym:Gym",
    "procgen": "robustbench_rl.envs.procgen:Procgen",
    "pushblock": "robustbench_rl.envs.pushblock:PushBlock",
}


class EnvInfo(NamedTuple):
    spec: EnvSpec  # with its id in canonical form and its range filled in
    actions: int
    action_space: ActionSpace
    obs_range: ObservationRange
    encoding: Encoding
    raw: RawForm
    obs_shape: tuple[int, ...]
    max_steps: int
    time_limit: int | None
    typical_steps: int
    seeds_converge: bool
    shares_steps: bool
    may_draw: bool
    has_few_starts: bool
    side_by_side: int
    extra_inputs: int
    stacked: int
    has_physics: bool
    in_bytes: bool  # whether observations are whole pixel values


def require_extra(env_id: str) -> None:
    """Raise an error if the game needs an extra that is not installed, before any model is downloaded for it."""
    if env_id in OLD_ROBOTS:
        require_mujoco(env_id)
    elif family(env_id) == "procgen":
        resolve_name("robustbench_rl.envs.procgen:require_envpool")()


def make_env(spec: EnvSpec) -> Env:
    env: Env = resolve_name(FAMILIES[family(spec.id)])(spec)
    return env


@lru_cache(maxsize=256)
def describe(spec: EnvSpec) -> EnvInfo:
    """Check that the environment can be made here, and say what it is like."""
    spec = spec if spec.source else spec.model_copy(update={"id": canonical(spec.id)})
    if (spec.channels or spec.normaliser) and family(spec.id) != "gymnasium":
        raise UsageError(f"--channels and --normaliser are for Gymnasium games, not for {spec.id}. Leave them out.")
    if spec.eps_unit == "std" and not spec.normaliser:
        raise UsageError("eps in standard deviations needs a normaliser.")
    if (spec.score or spec.masks) and family(spec.id) != "gymnasium":
        raise UsageError(f"--score and --masks are for Gymnasium games, not for {spec.id}. Leave them out.")
    if (spec.preprocessing or spec.actions) and family(spec.id) != "atari":
        raise UsageError(f"--preprocessing is for Atari games, and {spec.id} is not one. Leave it out.")
    if (spec.frames or spec.time_feature) and family(spec.id) not in ("atari", "gymnasium"):
        raise UsageError(f"--frames is for Atari and Gymnasium games, and {spec.id} is not one. Leave it out.")
    if (spec.low is None) != (spec.high is None):
        raise UsageError("Give both --obs-low and --obs-high, or neither.")
    with closing(make_env(spec)) as env:
        if len(env.obs_shape) > 1 and (spec.normaliser or (spec.low is not None and not spec.channels)):
            raise UsageError(f"--obs-low, --obs-high and --normaliser are for vectors, and {spec.id} shows images.")
        if spec.effects is not None and len(spec.effects) != env.actions:
            raise UsageError(f"{spec.id} has {env.actions} actions, so `effects` must list {env.actions} numbers.")
        obs_range = _with_mask_protected(_obs_range(env), env) if spec.masks else _obs_range(env)
        derived = {"obs_range": obs_range, "in_bytes": env.reset(0).dtype == "uint8"}
        return EnvInfo._make(derived[name] if name in derived else getattr(env, name) for name in EnvInfo._fields)


@lru_cache(maxsize=256)
def can_be_copied(spec: EnvSpec) -> bool:
    with closing(make_env(spec)) as env:
        return env.has_snapshots


def _obs_range(env: Env) -> ObservationRange:
    if len(env.obs_shape) > 1:
        return ObservationRange(eps_per_unit=env.encoding.scale[0]) if env.spec.eps_unit else ObservationRange()
    if env.spec.eps_unit is None:
        return ObservationRange(may_leave_range=env.spec.inputs == "raw")
    low, high = (tuple(env.encoding.unclipped().encode(np.array(end)).tolist()) for end in (env.raw.low, env.raw.high))
    return ObservationRange(eps_per_unit=1, low=low, high=high, may_leave_range=True)


def _with_mask_protected(usual: ObservationRange, env: Env) -> ObservationRange:
    """A value outside its valid range can only be moved towards it. With an empty range, it cannot be moved at all."""
    low, high = (np.broadcast_to(end, env.obs_shape[0] - env.actions).tolist() for end in (usual.low, usual.high))
    empty_low, empty_high = [np.inf] * env.actions, [-np.inf] * env.actions
    return replace(usual, low=(*low, *empty_low), high=(*high, *empty_high), may_leave_range=True)
