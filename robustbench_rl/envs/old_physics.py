"""Hopper, Walker2d, HalfCheetah and Ant as mujoco-py simulated them, which their -v2 and -v3 ids name.

They are Gymnasium's -v4 games with other masses: MuJoCo then gave a capsule the mass and the inertia of a
cylinder that is longer by its radius. Published agents score very differently on today's masses.
"""

import warnings
from functools import cache
from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv, ant_v4, half_cheetah_v4, hopper_v4, walker2d_v4


@cache
def _model(path: str, total_mass: float | None) -> mujoco.MjModel:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*settotalmass")
        spec, as_cylinders = mujoco.MjSpec.from_file(path), mujoco.MjSpec.from_file(path)
    spec.compiler.settotalmass = as_cylinders.compiler.settotalmass = -1

    placed = as_cylinders.compile()
    for geom in as_cylinders.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            radius, half_length, _ = placed.geom_size[geom.id]
            geom.fromto, geom.alt.type = np.full(6, np.nan), mujoco.mjtOrientation.mjORIENTATION_QUAT
            geom.pos, geom.quat = placed.geom_pos[geom.id], placed.geom_quat[geom.id]
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_CYLINDER, [radius, half_length + radius / 2, 0]
    old = as_cylinders.compile()

    scale = total_mass / old.body_mass.sum() if total_mass else 1
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    for index, body in enumerate(spec.bodies[1:], start=1):  # the first is the world
        body.mass, body.inertia = scale * old.body_mass[index], scale * old.body_inertia[index]
        body.ipos, body.iquat, body.explicitinertial = old.body_ipos[index], old.body_iquat[index], True
    return spec.compile()


class _OldMasses(MujocoEnv):
    TOTAL_MASS: float | None = None

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = _model(self.fullpath, self.TOTAL_MASS)
        return model, mujoco.MjData(model)


class Hopper(_OldMasses, hopper_v4.HopperEnv):
    pass


class Walker2d(_OldMasses, walker2d_v4.Walker2dEnv):
    pass


class HalfCheetah(_OldMasses, half_cheetah_v4.HalfCheetahEnv):
    TOTAL_MASS = 14


class Ant(_OldMasses, ant_v4.AntEnv):
    """Under MuJoCo 2.0, mujoco-py gave contact forces of 0, and so no contact cost (openai/gym#1541)."""

    def __init__(self, **settings: Any) -> None:
        ant_v4.AntEnv.__init__(self, use_contact_forces=True, **settings)

    def drop_contact_forces(self) -> None:
        self._contact_force_range = 0.0, 0.0
