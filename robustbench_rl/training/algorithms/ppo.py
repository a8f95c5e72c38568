"""Proximal policy optimisation (Schulman et al., 2017), with generalised advantage estimation."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.devices import repeatable
from robustbench_rl.learning.normalising import RewardScale
from robustbench_rl.learning.ppo import advantages, clipped_surrogate, standardised
from robustbench_rl.networks.network import ScoreNetwork
from robustbench_rl.play.training_games import Transitions
from robustbench_rl.specs.learners import PPOSettings
from robustbench_rl.training.algorithms.intrinsic import Curiosity, IntrinsicReward, load_user_reward
from robustbench_rl.training.hardening.terms import CleanPass
from robustbench_rl.training.learner import Learner, Setup


class Experience(NamedTuple):
    """T steps of N games, as they were played. Tensors are [T, N], and box actions [T, N, A]."""

    obs: NDArray[Any]
    shown: Tensor | None  # if any game is attacked
    last_frames: dict[int, NDArray[Any]]  # of the episodes that ended, by their last step's place in the flat rollout
    action: Tensor
    log_prob: Tensor
    value: Tensor
    reward: Tensor
    ended: Tensor
    terminated: Tensor
    value_if_cut_off: Tensor


class Choices(NamedTuple):
    """What the policy did when it played. All have B rows."""

    action: Tensor
    log_prob: Tensor
    advantage: Tensor


class Rollout(NamedTuple):
    """A rollout that is ready to learn from, flattened over steps and games."""

    obs: NDArray[Any]
    choices: Choices
    value: Tensor
    value_target: Tensor
    parent_scores: Tensor | None
    shown: Tensor | None
    reward: Tensor
    discount: Tensor
    next_obs: Callable[[], NDArray[Any]]


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    held = old_value + (value - old_value).clamp(-clip, clip)
    return 0.5 * torch.maximum((value - target).square(), (held - target).square()).mean()


class PPO(Learner[PPOSettings]):
    network: ScoreNetwork

    def __init__(self, network: ScoreNetwork, settings: PPOSettings, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self._policy = self.envs.action_space.distribution(getattr(network, "log_std", None))
        reward_gamma = settings.gamma if settings.reward_gamma is None else settings.reward_gamma
        self._reward_scale = self.saved["reward_scale"] = RewardScale(settings.envs, reward_gamma)
        self._curiosity = None
        if source := self.intrinsic_reward():
            self._curiosity = self.saved["curiosity"] = Curiosity(source, settings, self.device)

    def intrinsic_reward(self) -> IntrinsicReward | None:
        return load_user_reward(self.settings.intrinsic) if self.settings.intrinsic else None

    def advance(self) -> None:
        with torch.no_grad():
            rollout = self._collect()
        count = len(rollout.obs)
        for _ in range(self.settings.epochs):
            for rows in np.array_split(self.rng.permutation(count), max(count // self.settings.batch_size, 1)):
                with self.precision():
                    loss, regret = self._loss(rollout, rows)
                self.descend(loss)
                self.pace(regret)
        self.steps += count

    def _collect(self) -> Rollout:
        settings = self.settings
        with repeatable(1) if self.resources.emulator_processes else nullcontext():  # they need the other cores
            played = self._play()
        obs = played.obs.reshape(-1, *played.obs.shape[2:])
        scaled = self._scaled(played.reward, played.ended)
        reward = scaled + settings.gamma * played.value_if_cut_off

        @cache
        def next_obs() -> NDArray[Any]:
            following = np.concatenate([obs[settings.envs :], self.envs.obs])
            for row, frame in played.last_frames.items():
                following[row] = frame
            return following

        if self._curiosity:
            reward += self._curiosity.rewards(obs, played.action, next_obs(), self.steps, self.rng)
        last_value = self.network.logits_and_value(self.tensor(self.envs.obs))[1]
        values = torch.cat([played.value, last_value[None]])
        advantage = advantages(reward, values, played.ended | played.terminated, settings.gamma, settings.gae_lambda)
        value_target = played.value + advantage
        if settings.standardise == "rollout":
            advantage = standardised(advantage)
        choices = Choices(played.action.flatten(0, 1), played.log_prob.flatten(), advantage.flatten())
        outcome = scaled.flatten(), settings.gamma * ~played.terminated.flatten(), next_obs
        return Rollout(
            obs,
            choices,
            played.value.flatten(),
            value_target.flatten(),
            self._parent_scores(obs),
            played.shown,
            *outcome,
        )

    def _play(self) -> Experience:
        settings = self.settings
        length = min(settings.rollout_steps, math.ceil((settings.steps - self.steps) / settings.envs))
        obs = np.empty((length, *self.envs.obs.shape), self.envs.obs.dtype)
        records, shown, last_frames, latest = [], [], dict[int, NDArray[Any]](), list[Tensor]()

        def act(seen: Tensor) -> Tensor:
            latest[:] = scores, _ = self.network.logits_and_value(seen)
            self.require_finite(scores)
            return self._policy.sample(scores, self.generator)

        for t in range(length):
            obs[t] = self.envs.obs
            step, (scores, value) = self.finish_step(turn := self.start_step(act)), latest
            last_frames |= {t * settings.envs + i: step.next_obs[i].copy() for i in np.flatnonzero(step.ended).tolist()}
            shown += [turn.shown] if self.attacker.attack else []
            outcome = map(self.tensor, (step.reward, step.ended, step.terminated))
            records.append(
                (turn.chosen, self._policy.log_prob(scores, turn.chosen), value, *outcome, self._value_if_cut_off(step))
            )
        return Experience(
            obs, torch.cat(shown) if shown else None, last_frames, *map(torch.stack, zip(*records, strict=True))
        )

    def _parent_scores(self, obs: NDArray[Any]) -> Tensor | None:
        if not (self.hardening and (anchor := self.hardening.anchor)):
            return None
        batches = np.array_split(obs, math.ceil(len(obs) / self.settings.batch_size))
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
            choices = choices._replace(advantage=standardised(choices.advantage))
        if self.hardening:
            guided = self.hardening.defence._advantage(
                obs, choices.action, choices.advantage, self.steps / settings.steps
            )
            choices = choices._replace(advantage=guided)

        def surrogate(scores: Tensor) -> Tensor:
            first_rows = Choices(*(values[: len(scores)] for values in choices))
            ratio = (self._policy.log_prob(scores, first_rows.action) - first_rows.log_prob).exp()
            return clipped_surrogate(ratio, first_rows.advantage, settings.clip)

        def outcome() -> tuple[Tensor, Tensor, Tensor]:
            return rollout.reward[rows], rollout.discount[rows], self.tensor(rollout.next_obs()[rows])

        features, first_layer = self.network.encode(obs if rollout.shown is None else rollout.shown[rows])
        scores, value = self.network.scores(features), self.network.state_value(features)
        policy_loss, regret = -surrogate(scores).mean(), scores.new_zeros(())
        if self.hardening and self.hardening.has_terms:
            parent_scores = None if rollout.parent_scores is None else rollout.parent_scores[rows]
            clean = CleanPass(obs, first_layer, scores, choices.action, parent_scores, None, outcome)
            if rollout.shown is not None:  # the defence starts from the true observations
                features, first_layer = self.network.encode(obs)
                clean = clean._replace(first_layer=first_layer, scores=self.network.scores(features))
            robust, anchor, regret = self.hardening.policy_terms(clean, self.radius, surrogate, self._policy)
            policy_loss = self.kappa * policy_loss + (1 - self.kappa) * robust + anchor
        value_loss = clipped_value_loss(value, rollout.value[rows], rollout.value_target[rows], settings.clip)
        entropy = self._policy.entropy(scores)
        return policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy, regret
