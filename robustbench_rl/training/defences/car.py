"""Consistent adversarial robustness: CAR-DQN (Li et al., 2024) and CAR-PPO (Li et al., 2025).

Both lower the largest error in a batch, in a soft form, where other defences lower the mean.
"""

from dataclasses import dataclass

from torch import Tensor

from robustbench_rl.training.defences.base import Defence, Minibatch
from robustbench_rl.training.defences.losses import penalty
from robustbench_rl.training.defences.radial import Radial, far_end


def soft_maximum(losses: Tensor, temperature: float) -> Tensor:
    return ((losses.detach() / temperature).softmax(0) * losses).sum()


@dataclass
class Car(Defence):
    car_temperature: float

    def q_loss(self, batch: Minibatch) -> Tensor:
        """The TD error at the farther end of the taken action's bounds."""
        assert batch.td_target is not None
        worst = far_end(batch, batch.td_target[:, None]).gather(1, batch.action[:, None]).squeeze(1)
        return soft_maximum(penalty(worst - batch.td_target), self.car_temperature)

    def policy_loss(self, batch: Minibatch) -> Tensor:
        """The negated surrogate, at the observation that makes it worst."""
        surrogate = batch.surrogate
        assert surrogate is not None
        return soft_maximum(
            -surrogate(batch.scores_that_raise(lambda scores: -surrogate(scores))), self.car_temperature
        )

    def reachable(self, batch: Minibatch) -> Tensor:
        return super().reachable(batch) if batch.td_target is None else Radial().reachable(batch)
