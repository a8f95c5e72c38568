"""Implicit quantile networks (Dabney et al., 2018): DQN with another loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.networks.network import Network
from robustbench_rl.specs.learners import IQNSettings
from robustbench_rl.training.algorithms.dqn import DQN, Sample, StandardLoss


def quantile_huber_loss(predicted: Tensor, taus: Tensor, targets: Tensor, huber: float) -> Tensor:
    """[B]. `predicted` [B, N] are the returns at the quantiles `taus` [B, N], and `targets` [B, M] are samples."""
    predicted, targets = torch.broadcast_tensors(predicted[:, :, None], targets[:, None, :])
    weight = (taus[:, :, None] - (targets < predicted).float()).abs()
    return (weight * F.smooth_l1_loss(predicted, targets, reduction="none", beta=huber)).mean(2).sum(1)


class IQN(DQN[IQNSettings]):
    network: Network
    target: Network

    def standard_loss(self, sample: Sample, features: Tensor) -> StandardLoss:
        def returns(network: Network, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
            shape = len(features), self.settings.train_quantiles
            taus = torch.rand(shape, generator=self.generator, device=self.device)
            return network.quantiles_of(features, taus).take_along_dim(action[:, None, None], 2).squeeze(2), taus

        with torch.no_grad():
            judged = self.judged(
                sample.next_obs, (self.network if self.settings.double else self.target)(sample.next_obs)
            )
            next_action = judged.argmax(1)
            if self.replaced_share:
                draws = torch.rand(len(judged), generator=self.generator, device=self.device)
                next_action = judged.argmin(1).where(draws < self.replaced_share, next_action)
            ahead, _ = returns(self.target, self.target.trunk(sample.next_obs), next_action)
        targets = sample.reward[:, None] + sample.discount[:, None] * ahead
        predicted, taus = returns(self.network, features, sample.action)
        losses, td_target = quantile_huber_loss(predicted, taus, targets, self.settings.huber), targets.mean(1)
        return StandardLoss(losses, td_target, predicted.detach().mean(1) - td_target)
