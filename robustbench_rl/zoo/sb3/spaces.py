"""Gymnasium's spaces, rebuilt from the stand-ins in a saved model, and what Stable-Baselines3 makes of each kind."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from robustbench_rl.zoo.inert.pickles import Malformed, StandIn
from robustbench_rl.zoo.inert.values import as_array

_MOST_VALUES = 10**7


def space_of(saved: Any, nested: bool = False) -> spaces.Space[Any]:
    """Raises Malformed."""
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
    """Such a space is put channels first, and divided by 255."""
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
