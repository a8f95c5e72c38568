"""The state of a Gymnasium game: the attributes of the game and of its wrappers, and MuJoCo's simulation."""

import io
import pickle
from typing import Any

import cloudpickle

from robustbench_rl.envs import robots
from robustbench_rl.envs.gym_wrappers import GymEnv, wrappers_of

# Attributes that Gymnasium gives every game, and that play does not change.
_FIXED = {"env", "spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
_FIXED |= {prefix + name for name in ("observation_space", "action_space", "metadata") for prefix in ("", "_")}
_FIXED_IN = {"gymnasium.envs.toy_text": {"P", "desc", "initial_state_distrib"}}
_OF_MUJOCO = {"model", "data", "mujoco_renderer"}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """An attribute may refer to the game or to a wrapper. It then refers to those of the game that is restored."""

    places: dict[int, int]

    def persistent_id(self, thing: object) -> int | None:
        return self.places.get(id(thing))


class _Unpickler(pickle.Unpickler):
    layers: list[Any]

    def persistent_load(self, place: int) -> object:
        return self.layers[place]


def _layers(env: GymEnv) -> list[Any]:
    return [*wrappers_of(env), env.unwrapped]


def _changing(layer: object) -> dict[str, Any]:
    fixed = _FIXED | _FIXED_IN.get(type(layer).__module__.rpartition(".")[0], set())
    fixed |= _OF_MUJOCO if robots.simulation_of(layer) else set()
    return {name: value for name, value in vars(layer).items() if name not in fixed}


def state_of(env: GymEnv, extras: object) -> bytes:
    """These bytes never leave the process. A game may hold something that cannot be pickled, and then raises."""
    layers, pickler = _layers(env), _Pickler(file := io.BytesIO())
    pickler.places = {id(layer): place for place, layer in enumerate(layers)}
    pickler.dump((list(map(_changing, layers)), robots.physics_of(env.unwrapped), extras))
    return file.getvalue()


def set_state(env: GymEnv, state: bytes) -> Any:
    """Returns the extras."""
    unpickler = _Unpickler(io.BytesIO(state))
    unpickler.layers = _layers(env)
    attributes, physics, extras = unpickler.load()
    for layer, own in zip(unpickler.layers, attributes, strict=True):
        for name in _changing(layer).keys() - own.keys():
            del vars(layer)[name]
        vars(layer).update(own)
    if physics:
        robots.set_physics(env.unwrapped, physics)
    return extras
