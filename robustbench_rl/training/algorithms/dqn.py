"""DQN (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016) and n-step returns."""

import copy
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.networks.network import ScoreNetwork
from robustbench_rl.play.loop import Turn
from robustbench_rl.play.training_games import Transitions
from robustbench_rl.spaces.observations import to_pixels
from robustbench_rl.specs.learners import QSettings
from robustbench_rl.threats.actions import ActionChange
from robustbench_rl.training.algorithms.off_policy import OffPolicyLearner
from robustbench_rl.training.algorithms.replay_buffer import ReplayBuffer
from robustbench_rl.training.defences.losses import penalty
from robustbench_rl.training.hardening.terms import CleanPass
from robustbench_rl.training.learner import Setup
from robustbench_rl.training.revival import Revival

Q = TypeVar("Q", bound=QSettings)


class Sample(NamedTuple):
    """A batch from the replay buffer, on the device."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum over n steps
    discount: Tensor  # gamma to the n, or 0 where the episode terminated
    next_obs: Tensor  # n steps later
    extras: Tensor  # what a robust phase stored with each step


class StandardLoss(NamedTuple):
    """The standard loss of each step in a batch, and what it was computed from."""

    loss: Tensor
    td_target: Tensor
    td_error: Tensor
    q: Tensor | None = None  # [B, A], if the loss needed them


def td_loss(q: Tensor, action: Tensor, td_target: Tensor) -> StandardLoss:
    error = q.gather(1, action[:, None]).squeeze(1) - td_target
    return StandardLoss(penalty(error), td_target, error.detach(), q)


class DQN(OffPolicyLearner[Q]):
    ANCHOR_FOLLOWS = True  # the hinge holds even a wrong action ahead by half its gap, however the TD loss pulls
    network: ScoreNetwork

    def __init__(self, network: ScoreNetwork, settings: Q, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self.target = self.saved["target"] = copy.deepcopy(network).requires_grad_(False)
        extras = self.hardening.extras_size if self.hardening else 0
        self.replay = ReplayBuffer(settings.buffer_size, self.envs.obs, self.device, extras)
        self._least_reward = np.float32(np.inf)  # the smallest size of any reward so far, other than 0
        self._revival = Revival(network, self.optimiser, settings.revive_every, self.generator)

    def advance(self) -> None:
        period = self.steps // self.settings.target_every
        super().advance()
        if self.steps // self.settings.target_every > period:
            self.target.load_state_dict(self.network.state_dict())

    def greedy_actions(self, shown: Tensor) -> NDArray[np.int64]:
        action = self.network(shown).argmax(1)
        self._extras = self.hardening.extras(self.obs, action, self.radius, self.target) if self.hardening else 0
        return action.cpu().numpy()

    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        self._least_reward = np.abs(step.reward).min(where=step.reward != 0, initial=self._least_reward)
        self.replay.add(action, step, self.envs.obs, self._extras)

    def start_step(self, act: Callable[[Tensor], Tensor]) -> Turn:
        turn = super().start_step(act)
        if self.hardening and self.hardening.learns_from_shown:
            shown = to_pixels(turn.shown) if self.envs.obs.dtype == np.uint8 else turn.shown
            self.replay.replace_newest(shown.cpu().numpy())
        return turn

    def _scaled(self, reward: NDArray[np.float32]) -> NDArray[np.float32]:
        """The square root keeps a large reward worth more than a small one, which clipping does not."""
        if self.settings.rewards == "sqrt":
            return np.sign(reward) * np.sqrt(np.abs(reward) / self._least_reward)
        return reward.clip(-1, 1) if self.settings.rewards == "clip" else reward

    def update(self) -> None:
        settings, weight = self.settings, None
        if settings.prioritise:
            places, chance = self.replay.draw_by_error(settings.batch_size, settings.prioritise, self.rng)
            weight = self.tensor(chance**-settings.importance_weights)
        else:
            places = self.replay.draw_uniformly(settings.batch_size, self.rng)
        sample = Sample(*map(self.tensor, self.replay.batch(places, settings.n_step, settings.gamma, self._scaled)))
        loss, regret, td_error = self.loss(sample, self.radius, self.kappa, weight)
        self.descend(loss)
        self._revival.after_update()
        self.pace(regret)
        if settings.prioritise:
            self.replay.record_errors(places, td_error.abs().cpu().numpy())

    def loss(
        self, sample: Sample, radius: float, kappa: float, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the regret that paces eps, and each step's TD error. `weight` is each step's importance."""
        with self.precision():
            features, first_layer = self.network.encode(sample.obs)
            losses, td_target, td_error, q = self.standard_loss(sample, features)
        standard = losses.mean() if weight is None else (losses * weight).sum() / weight.sum()
        if not (self.hardening and self.hardening.has_terms):
            return standard, standard.new_zeros(()), td_error
        q = self.network.scores(features) if q is None else q
        first_layer = None if self.resources.bfloat16 else first_layer  # bounds start again, in float32
        extras, outcome = self.hardening.unpack_extras(sample.extras), (sample.reward, sample.discount, sample.next_obs)
        clean = CleanPass(sample.obs, first_layer, q, sample.action, *extras, lambda: outcome)
        robust = self.hardening.q_terms(clean, radius, td_target, self.target)
        return kappa * standard + (1 - kappa) * robust.loss + robust.anchor, robust.regret, td_error

    def standard_loss(self, sample: Sample, features: Tensor) -> StandardLoss:
        with torch.no_grad():
            next_q = self.target(sample.next_obs)
            judged = self.judged(sample.next_obs, self.network(sample.next_obs) if self.settings.double else next_q)
            ahead = next_q.gather(1, judged.argmax(1, keepdim=True)).squeeze(1)
            if self.replaced_share:
                ahead = ahead.lerp(next_q.gather(1, judged.argmin(1, keepdim=True)).squeeze(1), self.replaced_share)
            td_target = sample.reward + sample.discount * ahead
        return td_loss(self.network.scores(features), sample.action, td_target)

    def judged(self, next_obs: Tensor, q: Tensor) -> Tensor:
        """The scores that choose the action to bootstrap from."""
        return self.hardening.defence._next_scores(next_obs, q) if self.hardening else q

    @property
    def replaced_share(self) -> float:
        """The chance that an attacker puts the worst action in place of the next one (Tessler et al., 2019)."""
        return self.threat.share_of_steps(self.eps_reached) if isinstance(self.threat, ActionChange) else 0

    def anchor_moved(self) -> None:
        if self.hardening and (anchor := self.hardening.anchor):
            self.replay.rewrite_extras(lambda obs: anchor.scores(self.tensor(obs)).cpu().numpy())
