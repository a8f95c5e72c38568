"""State-adversarial regularisation: SA-DQN and SA-PPO (Zhang et al., 2020), with interval bounds throughout."""

import torch
from torch import Tensor

from robustbench_rl.training.defences.base import Minibatch
from robustbench_rl.training.defences.losses import gaps_to
from robustbench_rl.training.defences.radial import Radial, far_end

_WANTED_LEAD = 1.0


class StateAdversarial(Radial):
    """Keeps the policy under attack near the clean one. It shares with RADIAL only how eps is paced."""

    def q_loss(self, batch: Minibatch) -> Tensor:
        """Raises the least lead of the clean greedy action over any other."""
        best = batch.scores.argmax(1)
        rivals = gaps_to(batch.gap_bounds, best).scatter(1, best[:, None], -torch.inf)
        return rivals.amax(1).clamp(min=-_WANTED_LEAD).mean()

    def policy_loss(self, batch: Minibatch) -> Tensor:
        """A bound on the KL divergence from the clean policy. -log p(i) is the logsumexp of the gaps to score i."""
        logs = batch.scores.log_softmax(1)
        return (logs.exp() * (logs + batch.gap_bounds.logsumexp(1))).sum(1).mean()

    def gaussian_loss(self, batch: Minibatch) -> Tensor:
        """A bound on twice that divergence. The policy may also lower it by a larger deviation."""
        assert batch._log_std is not None
        return ((far_end(batch, batch.scores) - batch.scores) / batch._log_std.exp()).square().sum(1).mean()
