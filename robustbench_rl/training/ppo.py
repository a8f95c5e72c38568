"""Proximal policy optimisation."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.networks.network import Network
from robustbench_rl.training import ppo_losses
from robustbench_rl.training.games import Transitions
from robustbench_rl.training.learner import Learner
from robustbench_rl.training.ppo_losses import Choices
from robustbench_rl.training.settings import PPOSettings

_MAX_NORMALISED_REWARD = 10.0


class Rollout(NamedTuple):
    """Flattened over steps and games."""

    obs: NDArray[Any]
    choices: Choices
    value: Tensor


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
            self.moments += torch.tensor([len(step_reward), self._returns.sum(), (self._returns**2).sum()])
            self._returns[step_ended] = 0
        count, total, squares = self.moments.tolist()
        deviation = max(squares / count - (total / count) ** 2, 1e-8) ** 0.5
        return (reward / deviation).clamp(-_MAX_NORMALISED_REWARD, _MAX_NORMALISED_REWARD)


class PPO(Learner[PPOSettings]):
    def __init__(self, network: Network, env: EnvSpec, settings: PPOSettings, device: torch.device, steps: int) -> None:
        super().__init__(network, env, settings, device, steps)
        self._reward_scale = self.saved["reward_scale"] = RewardScale(settings.envs, settings.gamma)

    def advance(self) -> None:
        with torch.no_grad():
            rollout = self._collect()
        count = len(rollout.obs)
        for _ in range(self.settings.epochs):
            for rows in np.array_split(self.rng.permutation(count), max(count // self.settings.batch_size, 1)):
                self.descend(self._loss(rollout, rows))
        self.steps += count

    def _collect(self) -> Rollout:
        settings = self.settings
        length = min(settings.rollout_steps, -(-(settings.steps - self.steps) // settings.envs))
        obs = np.empty((length, *self.games.obs.shape), self.games.obs.dtype)
        records = []
        for t in range(length):
            obs[t] = self.games.obs
            logits, value = self.network.logits_and_value(self.tensor(obs[t]))
            self.require_finite(logits)
            action = torch.multinomial(logits.softmax(1), 1, generator=self.generator).squeeze(1)
            step = self.games.step(action.cpu().numpy())
            outcome = (torch.from_numpy(values).to(self.device) for values in (step.reward, step.ended))
            records.append((action, ppo_losses.log_prob(logits, action), value, *outcome, self._value_if_cut_off(step)))
        action, log_prob, value, reward, ended, cut_off_value = map(torch.stack, zip(*records, strict=True))
        reward = self._scaled(reward, ended) + settings.gamma * cut_off_value
        last_value = self.network.logits_and_value(self.tensor(self.games.obs))[1]
        advantage = ppo_losses.advantages(
            reward, torch.cat([value, last_value[None]]), ended, settings.gamma, settings.gae_lambda
        )
        choices = Choices(action.flatten(), log_prob.flatten(), advantage.flatten())
        return Rollout(obs.reshape(-1, *obs.shape[2:]), choices, value.flatten())

    def _value_if_cut_off(self, step: Transitions) -> Tensor:
        """An episode that ends only for lack of time would have gone on to earn this."""
        value = torch.zeros(len(step.ended), device=self.device)
        if len(cut := np.flatnonzero(step.ended & ~step.terminated)):
            value[cut] = self.network.logits_and_value(self.tensor(step.next_obs[cut]))[1]
        return value

    def _scaled(self, reward: Tensor, ended: Tensor) -> Tensor:
        if self.settings.rewards == "normalise":
            return self._reward_scale.forward(reward, ended)
        return reward.clamp(-1, 1) if self.settings.rewards == "clip" else reward

    def _loss(self, rollout: Rollout, rows: NDArray[np.int64]) -> Tensor:
        settings, obs, old_value = self.settings, self.tensor(rollout.obs[rows]), rollout.value[rows]
        action, log_prob, advantage = (values[rows] for values in rollout.choices)
        choices = Choices(action, log_prob, (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8))
        logits, value = self.network.logits_and_value(obs)
        surrogate = ppo_losses.clipped_surrogate(logits, choices, settings.clip)
        if settings.robust != "none":
            perturb = ppo_losses.ROBUST_LOGITS[settings.robust]
            extremes = perturb(self.network, obs, logits, action, self.eps, settings, self.generator)
            surrogate = torch.lerp(ppo_losses.robust_surrogate(extremes, choices, settings.clip), surrogate, self.kappa)
        value_loss = ppo_losses.clipped_value_loss(value, old_value, old_value + advantage, settings.clip)
        return (
            -surrogate.mean()
            + settings.value_weight * value_loss
            - settings.entropy_weight * ppo_losses.entropy(logits)
        )
