"""What a beam search knows beforehand: how to compare states, and perhaps a critic and a director of its own."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.attacks.director.practice import Features, Practice, forward, listed, named

Floats = NDArray[np.floating]

GAMMA = 0.996
HORIZON = 1 / (1 - GAMMA)
_MOST_CLEAN_STATES = 512
_STRETCHES, _LONGEST_STRETCH = 60, 8  # an episode has at least so many stretches, each of at most so many steps
_SHORT_EPISODE, _MOST_WIDENING = 64, 4  # steps; one of half that length gets twice the copies


def surveyed(practice: Practice, steps: int) -> dict[str, Tensor]:
    """What some clean play tells a guide."""
    inputs, usual_reward = practice.survey(steps)
    return named("features", Features.fit(inputs)) | {
        "clean": inputs[:: len(inputs) // _MOST_CLEAN_STATES + 1],
        "value_scale": torch.tensor((usual_reward or 1) * HORIZON),
        "length": torch.tensor(practice.steps // practice.games),
    }


class Guide:
    """It computes in float64 and rounds to float32, so that no answer depends on its batch."""

    def __init__(self, learned: Mapping[str, Tensor]) -> None:
        self._features = Features(*(each.double() for each in listed("features", learned)))
        self._clean = self.features_of(learned["clean"])
        self.value_scale, self.feature_count = float(learned["value_scale"]), self._clean.shape[1]
        self.usual_reward, length = self.value_scale / HORIZON, int(learned["length"])
        self.usual_length = length
        self.hold = min(max(length // _STRETCHES, 1), _LONGEST_STRETCH)  # steps between two selections
        self.widening = min(max(_SHORT_EPISODE // length, 1), _MOST_WIDENING)
        self.take_networks(learned)

    def take_networks(self, learned: Mapping[str, Tensor]) -> None:
        self._critic, self._director = (
            [each.double() for each in listed(name, learned)] for name in ("critic", "director")
        )
        self.has_learnt = bool(self._critic)

    def features_of(self, inputs: Tensor) -> Floats:
        return _rounded(self._features.of(inputs.double()))

    def value(self, features: Floats) -> Floats:
        """[N]: the discounted return that the agent is still expected to earn, if the search goes on."""
        if not self.has_learnt:
            return np.zeros(len(features))
        return self.value_scale * _rounded(forward(self._critic, torch.from_numpy(features), torch.relu))[:, 0]

    def direction(self, features: Floats) -> Floats:
        """[N, A]: the way to push the action that is expected to lower the return most."""
        if not self.has_learnt:
            return np.zeros((len(features), 1))
        return _rounded(forward(self._director, torch.from_numpy(features), torch.relu))

    def strangeness(self, features: Floats) -> Floats:
        """[N]: the squared distance to the nearest state of clean play."""
        return (np.square(self._clean).sum(1) - 2 * features @ self._clean.T).min(1) + np.square(features).sum(1)


def _rounded(values: Tensor) -> Floats:
    return values.float().double().numpy()
