"""Normalising observations by their running statistics, while a new agent with box actions learns.

The network carries the statistics, so checkpoints and best weights keep theirs. A saved model has them on its card.
"""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.envs.registry import describe
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.threat_model import ThreatModel

IN_DEVIATIONS = ThreatModel(eps_per_unit=1, low=-math.inf, high=math.inf)
_CLIP = 10.0
_LEAST_VARIANCE = 1e-8


class RunningNormaliser(nn.Module):
    moments: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        prior = torch.tensor([[1e-4], [0.0], [1e-4]], dtype=torch.float64)  # of mean 0 and variance 1
        self.register_buffer("moments", prior.repeat(1, size))  # the count, the sums and the sums of squares

    def update(self, obs: NDArray[Any]) -> None:
        values = obs.astype(np.float64)
        added = np.stack([np.full(values.shape[1], len(values)), values.sum(0), np.square(values).sum(0)])
        self.moments += self.moments.new_tensor(added)

    def mean_and_deviation(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        count, total, squares = self.moments.cpu().numpy()
        mean = total / count
        return mean, np.sqrt(np.maximum(squares / count - mean**2, 0) + _LEAST_VARIANCE)

    def forward(self, obs: NDArray[Any]) -> NDArray[np.float32]:
        mean, deviation = self.mean_and_deviation()
        return ((obs - mean) / deviation).clip(-_CLIP, _CLIP).astype(np.float32)


def wants_normaliser(env: EnvSpec) -> bool:
    """For a new network. `train` gives such an `env` to box actions on vectors, unless a range is chosen."""
    return env.inputs == "raw" and env.normaliser is None and len(describe(env).obs_shape) == 1


def normaliser_of(network: nn.Module) -> RunningNormaliser | None:
    found = getattr(network, "normaliser", None)
    return found if isinstance(found, RunningNormaliser) else None


def with_frozen_normaliser(network: CardNetwork, env: EnvSpec) -> tuple[CardNetwork, EnvSpec]:
    """The network without its statistics, and the game behind them, with eps in standard deviations."""
    if (running := normaliser_of(network)) is None:
        return network, env
    mean, deviation = running.mean_and_deviation()
    frozen = Normaliser(mean=tuple(mean.tolist()), deviation=tuple(deviation.tolist()), clip=_CLIP)
    bare = copy.deepcopy(network)
    del bare.normaliser
    return bare, env.model_copy(update={"normaliser": frozen, "eps_unit": "std"})
