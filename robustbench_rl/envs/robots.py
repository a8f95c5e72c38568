"""What games on MuJoCo need: its extra, a watch on its warnings, and a picture. Imports it only on demand."""

import sys
from copy import copy
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robustbench_rl.errors import UsageError

ANT_JOINT_VALUES, ANT_CONTACT_FORCES = 27, 84  # in an observation, in this order


def require_mujoco(env_id: str) -> None:
    if not find_spec("mujoco"):
        raise UsageError(f"{env_id} needs MuJoCo. Install it with: pip install 'robustbench-rl[mujoco]'")


@cache
def disable_mujoco_log_file() -> None:
    """Keep MuJoCo from writing its warnings to MUJOCO_LOG.TXT. We read its counters of them instead."""
    if find_spec("mujoco"):
        import mujoco

        if mujoco.get_mju_user_warning() is None:
            mujoco.set_mju_user_warning(lambda message: None)


def simulation_of(game: object) -> Any | None:
    """The game's MjData, or None if it does not run on MuJoCo."""
    data, mujoco = getattr(game, "data", None), sys.modules.get("mujoco")
    return data if mujoco and isinstance(data, mujoco.MjData) else None


def has_old_physics(game: object) -> bool:
    return any(kind.__module__ == f"{__package__}.old_physics" for kind in type(game).__mro__)


def instability_counters(game: object) -> NDArray[np.int32] | None:
    """A live view. MuJoCo starts an unstable simulation over and goes on, which would give a false return."""
    if (data := simulation_of(game)) is None:
        return None
    kinds = sys.modules["mujoco"].mjtWarning
    return data.warning.number[int(kinds.mjWARN_BADQPOS) : int(kinds.mjWARN_BADCTRL) + 1]


def outline(game: Any) -> list[tuple[float, float, float, float, float]]:
    """A robot's capsules and spheres seen from the side, as in `Env.outline`. Empty for any other game."""
    if (data := simulation_of(game)) is None:
        return []
    kinds, strokes = sys.modules["mujoco"].mjtGeom, []
    for kind, size, centre, axes in zip(
        game.model.geom_type, game.model.geom_size, data.geom_xpos, data.geom_xmat, strict=True
    ):
        if kind in (kinds.mjGEOM_CAPSULE, kinds.mjGEOM_SPHERE):
            half = axes.reshape(3, 3)[:, 2] * (size[1] if kind == kinds.mjGEOM_CAPSULE else 0)
            (x, _, z), (other_x, _, other_z) = centre - half, centre + half
            strokes.append((x, z, other_x, other_z, size[0]))
    return strokes


def scale_physics(game: Any, mass: float, friction: float) -> None:
    """The game gets a model of its own, since games may share one, as those with the old physics do."""
    mujoco, model = sys.modules["mujoco"], copy(game.model)
    game.model = model
    model.body_mass[:] *= mass
    model.body_inertia[:] *= mass
    model.geom_friction[:, 0] *= friction
    model.pair_friction[:, :2] *= friction
    mujoco.mj_setConst(model, mujoco.MjData(model))  # it overwrites the state that it is given


Physics = tuple[NDArray[np.float64], ...]


def physics_of(game: Any) -> Physics | None:
    """A copy of all that MuJoCo integrates, and of the bodies' places, which a reward may read before the step."""
    if (data := simulation_of(game)) is None:
        return None
    mujoco = sys.modules["mujoco"]
    state = np.empty(mujoco.mj_stateSize(game.model, _whole_state()))
    mujoco.mj_getState(game.model, data, state, _whole_state())
    return state, data.xpos.copy(), data.xipos.copy()


def set_physics(game: Any, physics: Physics) -> None:
    state, game.data.xpos[:], game.data.xipos[:] = physics
    sys.modules["mujoco"].mj_setState(game.model, game.data, state, _whole_state())


@cache
def _whole_state() -> int:
    return int(sys.modules["mujoco"].mjtState.mjSTATE_INTEGRATION)
