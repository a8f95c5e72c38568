"""Proximal policy optimisation."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.networks.network import ScoreNetwork
from robustbench_rl.training import ppo_losses
from robustbench_rl.training.agent_settings import PPOSettings
from robustbench_rl.training.games import Transitions
from robustbench_rl.training.hardening import CleanPass
from robustbench_rl.training.intrinsic import Curiosity, IntrinsicReward, own_reward
from robustbench_rl.training.learner import Learner, Setup
from robustbench_rl.training.ppo_losses import Choices
from robustbench_rl.training.reward_scale import RewardScale


class Rollout(NamedTuple):
    """Flattened over steps and games."""

    obs: NDArray[Any]
    choices: Choices
    value: Tensor
    value_target: Tensor
    parent_logits: Tensor | None


class PPO(Learner[PPOSettings]):
    network: ScoreNetwork

    def __init__(self, network: ScoreNetwork, settings: PPOSettings, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        reward_gamma = settings.gamma if settings.reward_gamma is None else settings.reward_gamma
        self._reward_scale = self.saved["reward_scale"] = RewardScale(settings.envs, reward_gamma)
        self._curiosity = None
        if source := self.intrinsic_reward():
            self._curiosity = self.saved["curiosity"] = Curiosity(source, settings, self.device)

    def intrinsic_reward(self) -> IntrinsicReward | None:
        return own_reward(self.settings.intrinsic) if self.settings.intrinsic else None

    def advance(self) -> None:
        with torch.no_grad():
            rollout = self._collect()
        count = len(rollout.obs)
        for _ in range(self.settings.epochs):
            for rows in np.array_split(self.rng.permutation(count), max(count // self.settings.batch_size, 1)):
                loss, regret = self._loss(rollout, rows)
                self.descend(loss)
                self.pace(regret)
        self.steps += count

    def _collect(self) -> Rollout:
        settings = self.settings
        length = min(settings.rollout_steps, -(-(settings.steps - self.steps) // settings.envs))
        obs = np.empty((length, *self.games.obs.shape), self.games.obs.dtype)
        records, last_frames = [], dict[int, NDArray[Any]]()
        for t in range(length):
            obs[t] = self.games.obs
            logits, value = self.network.logits_and_value(self.tensor(obs[t]))
            self.require_finite(logits)
            action = torch.multinomial(logits.softmax(1), 1, generator=self.generator).squeeze(1)
            step = self.games.step(action.cpu().numpy())
            last_frames |= {t * settings.envs + i: step.next_obs[i].copy() for i in np.flatnonzero(step.ended).tolist()}
            outcome = (torch.from_numpy(values).to(self.device) for values in (step.reward, step.ended))
            records.append((action, ppo_losses.log_prob(logits, action), value, *outcome, self._value_if_cut_off(step)))
        action, log_prob, value, reward, ended, cut_off_value = map(torch.stack, zip(*records, strict=True))
        reward = self._scaled(reward, ended) + settings.gamma * cut_off_value
        flat_obs = obs.reshape(-1, *obs.shape[2:])
        if self._curiosity:
            next_obs = np.concatenate([flat_obs[settings.envs :], self.games.obs])
            for row, frame in last_frames.items():
                next_obs[row] = frame
            reward += self._curiosity.rewards(flat_obs, action, next_obs, self.steps, self.rng)
        last_value = self.network.logits_and_value(self.tensor(self.games.obs))[1]
        advantage = ppo_losses.advantages(
            reward, torch.cat([value, last_value[None]]), ended, settings.gamma, settings.gae_lambda
        )
        value_target = (value + advantage).flatten()
        if settings.standardise == "rollout":
            advantage = ppo_losses.standardised(advantage)
        choices = Choices(action.flatten(), log_prob.flatten(), advantage.flatten())
        return Rollout(flat_obs, choices, value.flatten(), value_target, self._parent_logits(flat_obs))

    def _parent_logits(self, obs: NDArray[Any]) -> Tensor | None:
        if not (self.hardening and (anchor := self.hardening.anchor)):
            return None
        batches = np.array_split(obs, -(-len(obs) // self.settings.batch_size))
        return torch.cat([anchor.scores(self.tensor(batch)) for batch in batches])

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

    def _loss(self, rollout: Rollout, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """The loss, and the regret that paces eps."""
        settings, obs = self.settings, self.tensor(rollout.obs[rows])
        choices = Choices(*(values[rows] for values in rollout.choices))
        if settings.standardise == "minibatch":
            choices = choices._replace(advantage=ppo_losses.standardised(choices.advantage))

        def surrogate(logits: Tensor) -> Tensor:
            first_rows = Choices(*(values[: len(logits)] for values in choices))
            return ppo_losses.clipped_surrogate(logits, first_rows, settings.clip)

        features, first_layer = self.network.encode(obs)
        logits, value = self.network.scores(features), self.network.state_value(features)
        policy_loss, regret = -surrogate(logits).mean(), logits.new_zeros(())
        if self.hardening:
            parent_logits = None if rollout.parent_logits is None else rollout.parent_logits[rows]
            clean = CleanPass(obs, first_layer, logits, choices.action, parent_logits)
            robust, anchor, regret = self.hardening.policy_terms(clean, self.eps, surrogate)
            policy_loss = self.kappa * policy_loss + (1 - self.kappa) * robust + anchor
        value_loss = ppo_losses.clipped_value_loss(
            value, rollout.value[rows], rollout.value_target[rows], settings.clip
        )
        entropy = ppo_losses.entropy(logits)
        return policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy, regret
