"""MTL-IBP (De Palma et al., 2024): a mix of the loss on interval bounds and the loss on adversarial examples."""

from dataclasses import dataclass

from torch import Tensor

from robustbench_rl.training.defences.adversarial import Adversarial
from robustbench_rl.training.defences.base import Defence, Minibatch
from robustbench_rl.training.defences.radial import Radial


@dataclass
class MtlIbp(Defence):
    """The two losses are those of `at` and `radial`. eps is paced by the attack, since the bounds may stay loose."""

    ibp_weight: float

    def q_loss(self, batch: Minibatch) -> Tensor:
        return Adversarial().q_loss(batch).lerp(Radial().q_loss(batch), self.ibp_weight)

    def policy_loss(self, batch: Minibatch) -> Tensor:
        return Adversarial().policy_loss(batch).lerp(Radial().policy_loss(batch), self.ibp_weight)

    def gaussian_loss(self, batch: Minibatch) -> Tensor:
        return Adversarial().gaussian_loss(batch).lerp(Radial().gaussian_loss(batch), self.ibp_weight)
