"""A linear director, found by CMA-ES (Hansen, 2016).

Each candidate pushes in one way for a whole episode. That finds the rhythm that topples an agent, which noise at
each step does not.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.attacks.director.practice import Features, Layers, Practice
from robustbench_rl.learning.cma_es import cma_search

_POPULATION = 16
_MOST_FEATURES = 24


class DirectorCMA:
    def __init__(self, features: Features, actions: int, learned: Mapping[str, Tensor], seed: int) -> None:
        self._features, self._shape = features, (actions, min(features.projection.shape[1], _MOST_FEATURES) + 1)
        self._search = cma_search(np.zeros(math.prod(self._shape)), _POPULATION, True, np.random.default_rng(seed))
        self._returns = list(learned.get("evolution.returns", ()))
        for returns in self._returns:  # they are all that the search's state depends on
            self._search.tell(self._search.ask(), returns.tolist())

    def learn(self, practice: Practice, until: float, progress: float) -> None:
        """Play one generation of candidates on the same game. If the budget ends first, the returns so far count."""
        candidates = self._search.ask()
        maps = self._as_maps(candidates)

        def direct(inputs: Tensor, places: Tensor) -> Tensor:
            with_one = F.pad(self._features.of(inputs)[:, : self._shape[1] - 1], (0, 1), value=1)
            return (maps[places] @ with_one[:, :, None]).squeeze(2)

        self._returns.append(practice.returns([*practice.new_games(1)] * _POPULATION, direct, until))
        self._search.tell(candidates, self._returns[-1].tolist())

    def _as_maps(self, candidates: Any) -> Tensor:
        return torch.tensor(np.array(candidates), dtype=torch.float32).view(-1, *self._shape)

    def layers(self) -> Layers:
        (mean,) = self._as_maps(self._search.mean)
        return [F.pad(mean[:, :-1], (0, self._features.projection.shape[1] - self._shape[1] + 1)), mean[:, -1]]

    def state(self) -> dict[str, Tensor]:
        return {"evolution.returns": torch.stack(self._returns)} if self._returns else {}
