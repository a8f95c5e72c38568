"""An attack on the return that trusts only the game's rewards, since a defence may distort the agent's scores.

It is a rollout algorithm (Bertsekas et al., 1997): each way to steer is judged by what the agent earns after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from robustbench_rl.attacks.episode import Simulator, Trajectory
from robustbench_rl.attacks.lookahead import Lookahead
from robustbench_rl.attacks.steering import Steer

_CHECKS, _STEPS_BETWEEN_CHECKS = 32, 4


@dataclass
class Rollout(Lookahead):
    def advance(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> list[Trajectory]:
        stretch = self.stretch(trajectories, simulator)
        chosen = simulator.play(trajectories, None, stretch)
        tried = [{each._actions_since(start)} for each, start in zip(chosen, trajectories, strict=True)]
        least = np.full(len(chosen), np.nan)  # found once the episode has a choice
        for target in sorted(set(simulator.effects)):
            steered = simulator.play(trajectories, Steer(self.steps, target), stretch)
            actions = [each._actions_since(start) for each, start in zip(steered, trajectories, strict=True)]
            new = [at for at, taken in enumerate(actions) if taken not in tried[at]]
            earned = _earnings([steered[at] for at in new], simulator)
            first = [at for at in new if np.isnan(least[at])]
            least[first] = _earnings([chosen[at] for at in first], simulator)
            for at, value in zip(new, earned, strict=True):
                tried[at].add(actions[at])
                if value < least[at]:
                    chosen[at], least[at] = steered[at], value
        return chosen


def _earnings(trajectories: Sequence[Trajectory], simulator: Simulator) -> NDArray[np.float64]:
    """The return so far, summed over checks while the agent is left alone. So a reward that comes later counts less."""
    sums = np.zeros(len(trajectories))
    for _ in range(_CHECKS if trajectories else 0):
        trajectories = simulator.play(trajectories, None, _STEPS_BETWEEN_CHECKS)
        sums += [each.total for each in trajectories]
    return sums
