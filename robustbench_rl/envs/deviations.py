"""The deviations that measure eps in the unit `shared`. They cover the game's own entries, without any stack."""

import tomllib
from functools import cache
from importlib.resources import files

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import game
from robustbench_rl.envs.registry import describe
from robustbench_rl.envs.robots import ANT_JOINT_VALUES

Deviations = tuple[float, ...]

_FORCES_ON_THE_WORLD = 6  # Ant-v5 leaves these out


@cache
def _robots() -> dict[tuple[str, int], Deviations]:
    """By game and number of entries."""
    table = tomllib.loads(files(__package__).joinpath("robot_deviations.toml").read_text("utf-8"))
    joints, forces = table["ant"][:ANT_JOINT_VALUES], table["ant"][ANT_JOINT_VALUES:]
    versions = [*table.items(), ("ant", joints), ("ant", joints + forces[_FORCES_ON_THE_WORLD:])]
    return {(name, len(values)): tuple(values) for name, values in versions}


def own_entries(spec: EnvSpec) -> int:
    return len(describe(spec).raw.low) // (spec.frames or 1) - bool(spec.time_feature)


def robot_deviations(spec: EnvSpec) -> Deviations | None:
    return _robots().get((game(spec.id), own_entries(spec)))


def agent_deviations(spec: EnvSpec) -> Deviations | None:
    """Those that the agent was trained under, or else its normaliser's for the newest frame."""
    if spec.eps_scale or not spec.normaliser:
        return spec.eps_scale
    count = own_entries(spec)
    return spec.normaliser.deviation[-count - bool(spec.time_feature) :][:count]
