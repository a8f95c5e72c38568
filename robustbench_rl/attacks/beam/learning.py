"""Fitting a guide to the trees that beam searches have grown.

The critic learns the least return that a search found from each state. The director learns from copies that went on
from the same state, where only the push can explain a difference.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.attacks.beam.guide import GAMMA, HORIZON, Floats, Guide
from robustbench_rl.attacks.beam.search import Stretch
from robustbench_rl.attacks.director.practice import forward, named

_HIDDEN = (96, 96)
_LAMBDA = 0.95  # for each stretch
_BATCH_SIZE, _LR = 256, 2e-3
_EXPECTILE = 0.85  # the weight of values that are too high: one fall that was found outweighs many that were missed


class GuideLearner:
    def __init__(self, guide: Guide, actions: int, seed: int) -> None:
        self._generator, self._value_scale = torch.Generator().manual_seed(seed), guide.value_scale
        self._critic = self._new_layers(guide.feature_count, 1)
        self._director = self._new_layers(guide.feature_count, actions)
        self._optimiser = torch.optim.Adam([*self._critic, *self._director], _LR, fused=True)
        self._is_new = True

    def _new_layers(self, inputs: int, outputs: int) -> list[Tensor]:
        layers = []
        for before, after in pairwise((inputs, *_HIDDEN, outputs)):
            layers += [torch.randn(after, before, generator=self._generator) / before**0.5, torch.zeros(after)]
        layers[-2] *= 0.01
        return [each.requires_grad_() for each in layers]

    def networks(self) -> dict[str, Tensor]:
        found = named("critic", self._critic) | named("director", self._director)
        return {name: value.detach().clone() for name, value in found.items()}

    def _value(self, features: Tensor) -> Tensor:
        return forward(self._critic, features, torch.relu).squeeze(-1)

    def fit(self, trees: Sequence[Sequence[Stretch]], updates: int, progress: float) -> None:
        if self._is_new:
            rewards = np.concatenate([each.reward[each.played] for each in trees[0]]) / len(trees[0][0].pushes)
            self._critic[-1].data += float(rewards.mean()) * HORIZON / self._value_scale
            self._is_new = False
        self._optimiser.param_groups[0]["lr"] = _LR * min(max(2 * (1 - progress), 0.1), 1)
        start, least, push, harm = (torch.cat(part) for part in zip(*map(self._examples, trees), strict=True))
        for rows in torch.randint(len(start), (updates, _BATCH_SIZE), generator=self._generator):
            with torch.enable_grad():
                expected = (forward(self._director, start[rows], torch.relu) * push[rows]).sum(1)
                error = self._value(start[rows]) - least[rows]
                weights = torch.where(error > 0, _EXPECTILE, 1 - _EXPECTILE)
                loss = (weights * error.square()).mean() + F.mse_loss(expected, harm[rows])
                self._optimiser.zero_grad()
                loss.backward()
            self._optimiser.step()

    @torch.no_grad()
    def _examples(self, tree: Sequence[Stretch]) -> list[Tensor]:
        """For each copy and stretch: its start, its family's least return, and its push and harm less their means."""
        parents, played, pushes, reward, terminated, start, end = map(np.array, zip(*tree, strict=True))
        value, discount = self._value(torch.from_numpy(end).float()).numpy(), GAMMA ** pushes.shape[1]
        returns, least = np.zeros(reward.shape), np.full((len(tree) + 1, reward.shape[1]), np.inf)
        for at in reversed(range(len(tree))):
            found_later = np.where(np.isfinite(least[at + 1]), least[at + 1], value[at])
            ahead = (1 - _LAMBDA) * value[at] + _LAMBDA * found_later
            returns[at] = reward[at] / self._value_scale + discount * ~terminated[at] * ahead
            np.minimum.at(least[at], parents[at, played[at]], returns[at, played[at]])
        family = (parents + parents.shape[1] * np.arange(len(tree))[:, None])[played]
        sizes = np.bincount(family)[family]

        def family_mean(values: Floats) -> Floats:
            return np.bincount(family, values)[family] / sizes

        harm = family_mean(returns[played]) - returns[played]
        spread = np.sqrt(family_mean(np.square(harm)))
        push = np.stack([entry - family_mean(entry) for entry in pushes.mean(1)[played].T], 1)
        found = start[played], least.ravel()[family], push, harm / (spread + np.median(spread) + 1e-9)
        return [torch.from_numpy(each).float() for each in found]
