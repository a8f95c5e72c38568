"""Stable-Baselines3's VecNormalize, from its pickle or from the live object."""

from pathlib import Path
from typing import Any

import numpy as np

from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.checkpoints import read_file, reading
from robustbench_rl.zoo.inert.pickles import Malformed, StandIn
from robustbench_rl.zoo.inert.torch_files import TorchFile
from robustbench_rl.zoo.inert.values import as_array

NO_NORMALISER = "none"


def read_normaliser(path: Path) -> Normaliser | None:
    """None if it normalised only the rewards."""
    with reading(path):
        saved = TorchFile(read_file(path), str(path)).root
        if not (isinstance(saved, StandIn) and saved.name.endswith(".VecNormalize")):
            raise UsageError(f"{path} is not Stable-Baselines3's VecNormalize. Name the file that its save() wrote.")
        if saved.attributes.get("norm_obs") is False:
            return None
        statistics = saved.attributes.get("obs_rms")
        if isinstance(statistics, dict):
            raise UsageError(f"{path} normalises Dict observations, which are not supported.")
        if not isinstance(statistics, StandIn):
            raise Malformed
        values = (statistics.attributes.get(name) for name in ("mean", "var"))
        settings = (saved.attributes.get(name) for name in ("epsilon", "clip_obs"))
        return _normaliser(*map(as_array, (*values, *settings)), source=str(path))


def live_normaliser(wrapper: Any) -> Normaliser | None:
    if wrapper is None or not wrapper.norm_obs:
        return None
    statistics = wrapper.obs_rms
    return _normaliser(statistics.mean, statistics.var, wrapper.epsilon, wrapper.clip_obs, source="Its VecNormalize")


def _normaliser(*values: Any, source: str) -> Normaliser:
    mean, variance, epsilon, clip = (np.ravel(value) for value in values)
    if not len(epsilon) == len(clip) == 1:
        raise Malformed
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance + epsilon)
    return Normaliser.parse(
        {"mean": mean.tolist(), "deviation": deviation.tolist(), "clip": min(clip[0], 1e30)}, source
    )
