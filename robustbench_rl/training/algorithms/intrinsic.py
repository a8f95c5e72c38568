"""Intrinsic rewards: the plug-in that users can write, and how PPO scales and trains one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.learning.normalising import RewardScale
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.specs.learners import PPOSettings
from robustbench_rl.user_code.imports import call_factory, is_reference, user_code


class IntrinsicReward(nn.Module):
    """A reward for PPO to add to the game's. Checkpoints keep its parameters and buffers.

    Each method gets a batch of steps: observations [B, ...] in [0, 1], actions [B], and what they led to.
    """

    batch_size: int = 256
    """Most steps in one call."""

    def compute(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """The reward [B] of each step. It is called for a whole rollout before any `update`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(obs, action, next_obs)")

    def update(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> None:
        """Learn from some steps of the rollout, in random order. Each step comes once."""


def load_user_reward(reference: str) -> IntrinsicReward:
    if not is_reference(reference):
        raise UsageError(f"--intrinsic takes file.py:factory, not '{reference}'. For RND use --agent rnd-ppo.")
    return call_factory(reference, IntrinsicReward).value


class Curiosity(nn.Module):
    def __init__(self, source: IntrinsicReward, settings: PPOSettings, device: torch.device) -> None:
        super().__init__()
        self.source, self._settings, self._device = source.to(device), settings, device
        self.scale = RewardScale(settings.envs, settings.intrinsic_gamma)

    def rewards(
        self, obs: NDArray[Any], action: Tensor, next_obs: NDArray[Any], steps: int, rng: np.random.Generator
    ) -> Tensor:
        """Weighted rewards [T, N] for the actions [T, N, ...] of a rollout, which the source then learns from."""

        def batches(rows: NDArray[np.int64]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            for some in np.array_split(rows, -(-len(rows) // self.source.batch_size)):
                yield (
                    to_tensor(obs[some], self._device),
                    action.flatten(0, 1)[some],
                    to_tensor(next_obs[some], self._device),
                )

        reward = torch.cat([self._computed(*batch) for batch in batches(np.arange(len(obs)))]).view(action.shape[:2])
        with torch.enable_grad():
            for batch in batches(rng.permutation(len(obs))):
                with user_code(f"The intrinsic reward {type(self.source).__name__}"):
                    self.source.update(*batch)
        settings = self._settings
        if settings.intrinsic_scaling == "rms":
            reward = self.scale(reward, torch.zeros_like(reward, dtype=torch.bool))
        elif settings.intrinsic_scaling == "minmax":
            reward = (reward - reward.min()) / (reward.max() - reward.min()).clamp(min=1e-12)
        return settings.intrinsic_weight * (1 - settings.intrinsic_decay) ** steps * reward

    def _computed(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        with user_code(f"The intrinsic reward {type(self.source).__name__}"):
            reward = self.source.compute(obs, action, next_obs)
        if not isinstance(reward, Tensor) or reward.shape != (len(action),):
            raise UsageError(f"{type(self.source).__name__}.compute must return a tensor with one reward for each row.")
        return reward.detach().to(obs)
