"""Double DQN with n-step returns."""

import copy
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.agents.graphs import Replayed, has_graphs
from robustbench_rl.networks.network import Network, ScoreNetwork
from robustbench_rl.training.agent_settings import QSettings
from robustbench_rl.training.dqn_losses import td_loss
from robustbench_rl.training.games import Transitions
from robustbench_rl.training.hardening import CleanPass
from robustbench_rl.training.learner import OffPolicyLearner, Setup
from robustbench_rl.training.replay import Replay

Q = TypeVar("Q", bound=QSettings)


class Sample(NamedTuple):
    """A replay batch on the device, with the action to bootstrap from."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Tensor
    notes: Tensor  # [B, n]: with an anchor the parent's scores, then with perturb_once the attacked observation
    next_action: Tensor | None = None  # None leaves the choice to the target network


class DQN(OffPolicyLearner[Q]):
    ANCHOR_FOLLOWS = True  # the hinge holds even a wrong action ahead by half its gap, however the TD loss pulls
    network: ScoreNetwork

    def __init__(self, network: ScoreNetwork, settings: Q, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self.target = self.saved["target"] = copy.deepcopy(network).requires_grad_(False)
        self._parent_notes = self.games.actions if settings.anchor else 0
        self._attack_notes = self.games.obs[0].size if settings.perturb_once and settings.robust == "at" else 0
        self.replay = Replay(settings.buffer_size, self.games.obs, self.device, self._parent_notes + self._attack_notes)
        self._replays = has_graphs(self.device) and isinstance(network, Network) and setup.defence is None
        self._replayed_scores, self._replayed_backward = Replayed(network), Replayed(self._backward, self.generator)

    def greedy_actions(self) -> NDArray[np.int64]:
        obs = self.tensor(self.games.obs)
        action = (self._replayed_scores if self._replays else self.network)(obs).argmax(1)
        notes = [obs.new_zeros(len(obs), 0)]
        if self.hardening and (parent_scores := self.hardening.parent_scores(obs)) is not None:
            notes.append(parent_scores)
        if self.hardening and self._attack_notes:
            notes.append(self.hardening.attack(obs, self.eps, self.target(obs), action).flatten(1))
        self._notes = torch.cat(notes, 1).cpu().numpy()
        return action.cpu().numpy()

    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        self.replay.add(action, step._replace(reward=step.reward.clip(-1, 1)), self.games.obs, self._notes)

    def anchor_moved(self) -> None:
        if self.hardening and (anchor := self.hardening.anchor):
            self.replay.rewrite_notes(lambda obs: anchor.scores(self.tensor(obs)).cpu().numpy())

    def advance(self) -> None:
        period = self.steps // self.settings.target_every
        super().advance()
        if self.steps // self.settings.target_every > period:
            self.target.load_state_dict(self.network.state_dict())

    def update(self) -> None:
        settings = self.settings
        batch = self.replay.sample(settings.batch_size, settings.n_step, settings.gamma, self.rng)
        outcome = (torch.from_numpy(values).to(self.device) for values in (batch.action, batch.reward, batch.discount))
        notes = torch.from_numpy(batch.notes).to(self.device)
        steps = self.tensor(batch.obs), *outcome, self.tensor(batch.next_obs), notes
        if self._replays:  # a graph would keep the first eps and kappa, unless they are tensors
            found = self._replayed_backward(*steps, torch.tensor([self.eps, self.kappa], device=self.device))
            self.apply_gradients(found[:2])
            regret = found[2]
        else:
            loss, regret = self._loss(Sample(*steps), self.eps, self.kappa)
            self.descend(loss)
        self.pace(regret)

    def _backward(self, *inputs: Tensor) -> Tensor:
        *steps, (eps, kappa) = inputs
        self.optimiser.zero_grad(set_to_none=False)  # each replay writes to the same memory
        loss, regret = self._loss(Sample(*steps), eps, kappa)
        return torch.cat([self.backward(loss), regret[None]])

    def _loss(self, sample: Sample, eps: Tensor | float, kappa: Tensor | float) -> tuple[Tensor, Tensor]:
        """The loss, and the regret that paces eps."""
        if self.settings.double:
            with torch.no_grad():
                sample = sample._replace(next_action=self.network(sample.next_obs).argmax(1))
        features, first_layer = self.network.encode(sample.obs)
        standard, q, td_target = self.standard_loss(sample, features)
        if not self.hardening:
            return standard, standard.new_zeros(())
        parent_q, attacked = sample.notes.split([self._parent_notes, self._attack_notes], 1)
        clean = CleanPass(
            sample.obs,
            first_layer,
            self.network.scores(features) if q is None else q,
            sample.action,
            parent_q if self._parent_notes else None,
            attacked.reshape(sample.obs.shape) if self._attack_notes else None,
        )
        robust = self.hardening.q_terms(clean, eps, td_target, self.target)
        return kappa * standard + (1 - kappa) * robust.loss + robust.anchor, robust.regret

    def standard_loss(self, sample: Sample, features: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The loss, the Q-values if it computed them, and their TD targets."""
        values, chosen = self.target(sample.next_obs), sample.next_action
        ahead = values.amax(1) if chosen is None else values.gather(1, chosen[:, None]).squeeze(1)
        q, td_target = self.network.scores(features), sample.reward + sample.discount * ahead
        return td_loss(q, sample.action, td_target), q, td_target
