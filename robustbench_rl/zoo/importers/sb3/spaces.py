"""The spaces that an agent was trained on, rebuilt from a saved model and held against those of its game."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import NEVER_VARIED, Normaliser
from robustbench_rl.envs.gym_frames import stacked_shape
from robustbench_rl.envs.robots import ANT_CONTACT_FORCES, ANT_JOINT_VALUES
from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.importers.sb3.layers import Sb3Agent
from robustbench_rl.zoo.inert.pickles import Malformed, StandIn
from robustbench_rl.zoo.inert.values import as_array

_MOST_VALUES = 10**7
_WRAPPERS = "Pass --env file.py:function, with the wrappers that it was trained behind."
_CONTACTS = slice(ANT_JOINT_VALUES, ANT_JOINT_VALUES + ANT_CONTACT_FORCES)
_NO_DEVIATION = 2e-4  # what VecNormalize's epsilon leaves of an entry that never varied


def space_of(saved: Any, nested: bool = False) -> spaces.Space[Any]:
    """The Gymnasium space that a saved one stands for. Raises Malformed if it is damaged."""
    if not isinstance(saved, StandIn):
        raise Malformed
    kind, attributes = saved.name.rpartition(".")[2], saved.attributes
    try:
        if kind == "Box":
            in_bytes = isinstance(dtype := attributes.get("dtype"), StandIn) and (dtype.args or ())[:1] == ("u1",)
            low, high = (as_array(attributes.get(end)) for end in ("low", "high"))
            return spaces.Box(low, high, dtype=np.uint8 if in_bytes else np.float64)
        if kind == "Dict" and not nested and len(parts := attributes["spaces"]) <= 1000:
            return spaces.Dict([(str(key), space_of(part, nested=True)) for key, part in parts.items()])
        sizes = attributes["nvec" if kind == "MultiDiscrete" else "n"]
        sizes = np.array(sizes, np.float64) if isinstance(sizes, tuple | list) else as_array(sizes)
        if not 0 < (sizes.prod() if kind == "MultiBinary" else sizes.sum()) <= _MOST_VALUES:
            raise Malformed
        space: spaces.Space[Any] = getattr(spaces, kind)(sizes.astype(np.int64).tolist())
        return space
    except (AssertionError, AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise Malformed from error


def is_image(space: spaces.Space[Any]) -> bool:
    """Whether Stable-Baselines3 treats the space as an image, which it puts channels first and divides by 255."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def holds_images(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and any(map(is_image, space.spaces.values()))


def box_values(space: spaces.Space[Any], batch: Any) -> NDArray[np.float64]:
    """[B, n]: the entries that a VecNormalize could change, for a batch of observations."""
    parts = (
        {key: (part, batch[key]) for key, part in space.items()}
        if isinstance(space, spaces.Dict)
        else {0: (space, batch)}
    )
    values = [np.reshape(rows, (len(rows), -1)) for part, rows in parts.values() if isinstance(part, spaces.Box)]
    return np.concatenate(values, 1, dtype=np.float64)


def can_be_normalised(space: spaces.Space[Any]) -> bool:
    """A VecNormalize would have changed an image's space."""
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    return any(isinstance(part, spaces.Box) and not is_image(part) for part in parts)


def fitting_options(
    agent: Sb3Agent, game: EnvSpec, frames: int | None, normaliser: Normaliser | None, source: str
) -> dict[str, Any]:
    """The `frames` and `channels` with which a Gymnasium game gives the agent's observations, or else an error."""
    assert game.source
    given, actions = game.source.observation_space, game.source.action_space
    if getattr(actions, "start", 0):
        raise UsageError(
            f"The actions of {game.id} start at {actions.start}, and Stable-Baselines3's at 0. {_WRAPPERS}"
        )
    trained, size = agent.space, spaces.flatdim(agent.space)
    frame_size = spaces.flatdim(given) + bool(game.time_feature)
    if normaliser and len(normaliser.mean) < size and size % len(normaliser.mean) == 0:
        frames = size // len(normaliser.mean)  # only a VecFrameStack can stand between the two
    elif frame_size == size:
        frames = None  # the game's own wrappers may stack them
    if size not in (frame_size, frame_size * (frames or 1)):
        stack = f"If a VecFrameStack made the difference, pass --frames {size // frame_size}. " * (
            size % frame_size == 0
        )
        raise UsageError(f"{source} takes {size} values, but {game.id} gives {frame_size}. {stack}{_WRAPPERS}")
    if isinstance(trained, spaces.Dict) and isinstance(given, spaces.Dict) and list(trained) != list(given):
        raise UsageError(f"{source} observes the keys {list(trained)}, but {game.id} gives {list(given)}. {_WRAPPERS}")
    if not (agent.from_old_gym or game.time_feature) and not _same_bounds(trained, given):
        raise UsageError(f"{source} was trained on observations in {trained}, but {game.id} gives {given}. {_WRAPPERS}")
    shape, trained_shape = stacked_shape(given, frames or 1), trained.shape or ()
    if len(trained_shape) < 2:
        return {"frames": frames}
    # Stable-Baselines3 takes an image's shortest axis for its channels, unless it has been told to leave it alone.
    transposed = is_image(trained) and len(shape) == 3 and np.argmin(shape) > 0 and shape != trained_shape
    if trained_shape != ((shape[2], *shape[:2]) if transposed else shape):
        raise UsageError(
            f"{source} takes observations of shape {trained_shape}, but {game.id} gives {shape}. {_WRAPPERS}"
        )
    if not is_image(trained):
        return {"frames": frames}
    is_plain = shape[0] == shape[1] > shape[2]  # which is how we read an image anyway
    return {"frames": frames, "channels": "first" if not transposed else None if is_plain else "last"}


def _bounds_of(space: spaces.Space[Any]) -> Any:
    """The distinct pairs of bounds, since a stack repeats them and a transposition moves them. 1e30 counts as none."""
    flat: Any = spaces.flatten_space(space)
    return np.unique(np.array([flat.low, flat.high], np.float64).clip(-1e30, 1e30).astype(np.float32), axis=1)


def _same_bounds(trained: spaces.Space[Any], given: spaces.Space[Any]) -> bool:
    first, second = _bounds_of(trained), _bounds_of(given)
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4)


def saw_contact_forces(agent: Sb3Agent, normaliser: Normaliser | None, source: str) -> bool:
    """Whether an agent of the old Ant saw contact forces. Some releases of mujoco-py gave only zeros."""
    if normaliser:
        return max(normaliser.deviation[_CONTACTS], default=1) > _NO_DEVIATION
    last = (agent.last_steps.shown, agent.last_steps.original) if agent.last_steps else ()
    if any(isinstance(rows, np.ndarray) and rows[..., _CONTACTS].any() for rows in last):
        return True
    raise UsageError(
        f"{source} does not show whether its simulator gave contact forces, which under MuJoCo 2.0 were always 0. "
        "Pass --contact-forces or --no-contact-forces."
    )


def without_unseen_contacts(normaliser: Normaliser) -> Normaliser:
    """Today's MuJoCo fills some contact forces that the old one left at 0."""
    deviation = np.array(normaliser.deviation)
    deviation[_CONTACTS][deviation[_CONTACTS] < _NO_DEVIATION] = NEVER_VARIED
    return normaliser.model_copy(update={"deviation": tuple(deviation.tolist())})
