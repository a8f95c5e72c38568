"""Stable-Baselines3's VecNormalize, from its pickle or from the live object."""

from pathlib import Path
from typing import Any

import numpy as np

from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.errors import UsageError
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.checkpoints import read_file, reading
from robustbench_rl.zoo.inert.pickles import Malformed, StandIn
from robustbench_rl.zoo.inert.torch_files import TorchFile
from robustbench_rl.zoo.inert.values import as_array


def normaliser_in(options: LoadOptions) -> Normaliser | None:
    return None if options.normaliser is None or options.says_not_normalised else read_normaliser(options.normaliser)


def read_normaliser(path: Path) -> Normaliser | None:
    """The statistics in a saved VecNormalize, or None if it normalised only the rewards."""
    with reading(path):
        saved = TorchFile(read_file(path), str(path)).root
        if not (isinstance(saved, StandIn) and saved.name.endswith(".VecNormalize")):
            raise UsageError(f"{path} is not Stable-Baselines3's VecNormalize. Name the file that its save() wrote.")
        if saved.attributes.get("norm_obs") is False:
            return None
        statistics = saved.attributes.get("obs_rms")
        epsilon, clip = (as_array(saved.attributes.get(name)) for name in ("epsilon", "clip_obs"))
        if not isinstance(statistics, dict):
            return _normaliser(*_moments(statistics), epsilon, clip, str(path))
        from robustbench_rl.zoo.importers.sb3.spaces import space_of

        moments = {key: _moments(part) for key, part in statistics.items()}
        return _of_dict(space_of(saved.attributes.get("observation_space")), moments, epsilon, clip, str(path))


def _moments(statistics: object) -> tuple[Any, Any]:
    if not isinstance(statistics, StandIn):
        raise Malformed
    return as_array(statistics.attributes.get("mean")), as_array(statistics.attributes.get("var"))


def live_normaliser(wrapper: Any) -> Normaliser | None:
    if not wrapper.norm_obs:
        return None
    statistics, settings = wrapper.obs_rms, (wrapper.epsilon, wrapper.clip_obs, "Its VecNormalize")
    if isinstance(statistics, dict):
        moments = {key: (part.mean, part.var) for key, part in statistics.items()}
        return _of_dict(wrapper.observation_space, moments, *settings)
    return _normaliser(statistics.mean, statistics.var, *settings)


def _of_dict(space: Any, moments: dict[str, tuple[Any, Any]], epsilon: Any, clip: Any, source: str) -> Normaliser:
    """The normaliser for a Dict observation as one flat vector. Parts without statistics pass unchanged."""
    from gymnasium import spaces

    if not isinstance(space, spaces.Dict) or np.size(epsilon) != 1 or np.size(clip) != 1:
        raise Malformed
    parts = []
    for key, part in space.items():
        flat: Any = spaces.flatten_space(part)
        if key not in moments and np.abs([flat.low, flat.high]).max() > clip:
            raise UsageError(f"{source} leaves out the key {key!r}, whose values we would clip to {float(clip):g}.")
        parts.append(moments.get(key, (np.zeros(flat.shape), np.ones(flat.shape) - epsilon)))
    mean, variance = (np.concatenate([np.ravel(each) for each in moment]) for moment in zip(*parts, strict=True))
    return _normaliser(mean, variance, epsilon, clip, source)


def _normaliser(mean: Any, variance: Any, epsilon: Any, clip: Any, source: str) -> Normaliser:
    if not np.size(epsilon) == np.size(clip) == 1:
        raise Malformed
    with np.errstate(all="ignore"):
        deviation = np.sqrt(np.ravel(variance) + np.ravel(epsilon))
    values = {"mean": np.ravel(mean).tolist(), "deviation": deviation.tolist(), "clip": min(np.ravel(clip)[0], 1e30)}
    return Normaliser.parse(values, source)
