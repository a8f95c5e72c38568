"""Running statistics: of rewards, of RND's inputs, and of the observations of a new agent with box actions.

A network carries the last, so checkpoints and best weights keep theirs. A saved model has them on its card.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import NEVER_VARIED, Normaliser
from robustbench_rl.envs.registry import describe
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.spaces.observations import ObservationRange

IN_DEVIATIONS = ObservationRange(eps_per_unit=1, low=-math.inf, high=math.inf)
_CLIP = 10.0
_LEAST_VARIANCE = 1e-8


class RunningMoments(nn.Module):
    """The mean and the variance of all the rows so far, after `prior` imaginary ones of mean 0 and variance 1."""

    moments: Tensor

    def __init__(self, shape: tuple[int, ...], prior: float = 1e-4) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(3, *shape, dtype=torch.float64))  # counts, sums, sums of squares
        self.moments[::2] = prior

    def add(self, rows: NDArray[np.float64] | Tensor) -> None:
        for moment, added in zip(self.moments, (len(rows), rows.sum(0), (rows**2).sum(0)), strict=True):
            moment += torch.as_tensor(added, device=moment.device)

    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        count, total, squares = self.moments
        return total / count, (squares / count - (total / count) ** 2).clamp(min=0)


class RunningNormaliser(RunningMoments):
    """With `fixed` deviations it learns only the means, and the deviations of entries that never varied in those."""

    def __init__(self, shape: tuple[int, ...], fixed: Sequence[float] | None = None) -> None:
        super().__init__(shape)
        self._fixed = np.resize(fixed or NEVER_VARIED, shape)

    def mean_and_deviation(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        mean, variance = (each.cpu().numpy() for each in self.mean_and_variance())
        return mean, np.where(self._fixed < NEVER_VARIED, self._fixed, np.sqrt(variance + _LEAST_VARIANCE))

    def forward(self, obs: NDArray[Any]) -> NDArray[np.float32]:
        mean, deviation = self.mean_and_deviation()
        return ((obs - mean) / deviation).clip(-_CLIP, _CLIP).astype(np.float32)


class RewardScale(RunningMoments):
    """Divides rewards by the running standard deviation of the discounted return."""

    def __init__(self, games: int, gamma: float) -> None:
        super().__init__(())
        self._returns, self._gamma = np.zeros(games), gamma

    def forward(self, reward: Tensor, ended: Tensor) -> Tensor:
        """The scaled rewards. Both arguments are [T, N]."""
        for step_reward, step_ended in zip(reward.cpu().numpy(), ended.cpu().numpy(), strict=True):
            self._returns = self._gamma * self._returns + step_reward
            self.add(self._returns)
            self._returns[step_ended] = 0
        return (reward / max(float(self.mean_and_variance()[1]), _LEAST_VARIANCE) ** 0.5).clamp(-_CLIP, _CLIP)


def wants_normaliser(env: EnvSpec) -> bool:
    """Whether a new network gets a running normaliser: with box actions on vectors, unless a range is chosen."""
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
    return bare, env.model_copy(update={"normaliser": frozen, "eps_unit": "shared" if env.eps_scale else "std"})
