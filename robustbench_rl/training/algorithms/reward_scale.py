"""Keeping rewards at a size that PPO's value loss can handle."""

import numpy as np
import torch
from torch import Tensor, nn

_MAX_NORMALISED_REWARD = 10.0


class RewardScale(nn.Module):
    """Divides rewards by the running standard deviation of the discounted return."""

    moments: Tensor

    def __init__(self, games: int, gamma: float) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([1e-4, 0.0, 1e-4], dtype=torch.float64))  # count, sum, squares
        self._returns, self._gamma = np.zeros(games), gamma

    def forward(self, reward: Tensor, ended: Tensor) -> Tensor:
        """Both are [T, N]."""
        for step_reward, step_ended in zip(reward.cpu().numpy(), ended.cpu().numpy(), strict=True):
            self._returns = self._gamma * self._returns + step_reward
            self.moments += self.moments.new_tensor([len(step_reward), self._returns.sum(), (self._returns**2).sum()])
            self._returns[step_ended] = 0
        count, total, squares = self.moments.tolist()
        deviation = max(squares / count - (total / count) ** 2, 1e-8) ** 0.5
        return (reward / deviation).clamp(-_MAX_NORMALISED_REWARD, _MAX_NORMALISED_REWARD)
