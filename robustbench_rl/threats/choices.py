"""Threats under which the attacker sets a few numbers, and does not write the observation itself."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from robustbench_rl.threats.base import Ball, Searchable
from robustbench_rl.threats.ledger import TimeStep
from robustbench_rl.threats.linf import Cube, Linf

Setting = tuple[float, ...]


class Choice(Searchable):
    """A choice is a setting: `size` numbers from -1 to 1, where 0 changes nothing and 1 uses all of eps."""

    size = 1
    mixes_eps = False

    def radius(self, eps: float) -> float:
        return eps

    def idle(self, obs: Tensor) -> Tensor:
        return obs.new_zeros(len(obs), self.size)

    def ball(self, obs: Tensor, radius: Tensor | float) -> Ball:
        ones = obs.new_ones(len(obs), self.size)
        return Cube(torch.zeros_like(ones), ones[:, :1], -ones, ones, Linf())

    def shown(self, obs: Tensor, choice: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        return obs


class ListedChoice(Choice):
    @abstractmethod
    def settings(self, radius: float) -> list[Setting]:
        """Those that are worth trying, without the one that changes nothing. The largest come first."""


class ObservationChoice(ListedChoice):
    """One whose setting changes what the agent sees at that step."""


def in_whole_steps(setting: Tensor, most: int) -> Tensor:
    """Whole numbers from -most to most. Settings that are drawn uniformly give each of them the same chance."""
    return (setting * (most + 0.5)).round().clamp(-most, most).long()
