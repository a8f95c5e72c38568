"""DQN (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016) and n-step returns."""

import copy
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.networks.network import ScoreNetwork
from robustbench_rl.training.algorithms.off_policy import OffPolicyLearner
from robustbench_rl.training.algorithms.replay_buffer import ReplayBuffer
from robustbench_rl.training.hardening.terms import CleanPass
from robustbench_rl.training.learner import Setup
from robustbench_rl.training.penalty import penalty
from robustbench_rl.training.settings.learners import QSettings
from robustbench_rl.training.vector_env import Transitions

Q = TypeVar("Q", bound=QSettings)


class Sample(NamedTuple):
    """A batch from the replay buffer, on the device."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum over n steps
    discount: Tensor  # gamma to the n, or 0 where the episode terminated
    next_obs: Tensor  # n steps later
    extras: Tensor  # what a robust phase stored with each step


def td_loss(q: Tensor, action: Tensor, td_target: Tensor) -> Tensor:
    return penalty(q.gather(1, action[:, None]).squeeze(1) - td_target).mean()


class DQN(OffPolicyLearner[Q]):
    ANCHOR_FOLLOWS = True  # the hinge holds even a wrong action ahead by half its gap, however the TD loss pulls
    network: ScoreNetwork

    def __init__(self, network: ScoreNetwork, settings: Q, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self.target = self.saved["target"] = copy.deepcopy(network).requires_grad_(False)
        extras = self.hardening.extras_size if self.hardening else 0
        self.replay = ReplayBuffer(settings.buffer_size, self.envs.obs, self.device, extras)

    def advance(self) -> None:
        period = self.steps // self.settings.target_every
        super().advance()
        if self.steps // self.settings.target_every > period:
            self.target.load_state_dict(self.network.state_dict())

    def greedy_actions(self) -> NDArray[np.int64]:
        obs = self.tensor(self.envs.obs)
        action = self.network(obs).argmax(1)
        self._extras = self.hardening.extras(obs, action, self.radius, self.target) if self.hardening else 0
        return action.cpu().numpy()

    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        reward = step.reward.clip(-1, 1) if self.settings.rewards == "clip" else step.reward
        self.replay.add(action, step._replace(reward=reward), self.envs.obs, self._extras)

    def update(self) -> None:
        settings = self.settings
        batch = self.replay.sample(settings.batch_size, settings.n_step, settings.gamma, self.rng)
        with self.precision():
            loss, regret = self.loss(Sample(*map(self.tensor, batch)), self.radius, self.kappa)
        self.descend(loss)
        self.pace(regret)

    def loss(self, sample: Sample, radius: float, kappa: float) -> tuple[Tensor, Tensor]:
        """The loss, and the regret that paces eps."""
        features, first_layer = self.network.encode(sample.obs)
        standard, q, td_target = self.standard_loss(sample, features)
        if not self.hardening:
            return standard, standard.new_zeros(())
        q = self.network.scores(features) if q is None else q
        clean = CleanPass(sample.obs, first_layer, q, sample.action, *self.hardening.unpack_extras(sample.extras))
        robust = self.hardening.q_terms(clean, radius, td_target, self.target)
        return kappa * standard + (1 - kappa) * robust.loss + robust.anchor, robust.regret

    def standard_loss(self, sample: Sample, features: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The loss, the Q-values if it computed them, and their TD targets."""
        with torch.no_grad():
            next_q = self.target(sample.next_obs)
            next_action = (self.network(sample.next_obs) if self.settings.double else next_q).argmax(1)
            td_target = sample.reward + sample.discount * next_q.gather(1, next_action[:, None]).squeeze(1)
        q = self.network.scores(features)
        return td_loss(q, sample.action, td_target), q, td_target

    def anchor_moved(self) -> None:
        if self.hardening and (anchor := self.hardening.anchor):
            self.replay.rewrite_extras(lambda obs: anchor.scores(self.tensor(obs)).cpu().numpy())
