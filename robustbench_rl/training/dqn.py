"""Double DQN with n-step returns."""

import copy
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.agents.graphs import Replayed, has_graphs
from robustbench_rl.networks.network import Network
from robustbench_rl.training.agent_settings import QSettings
from robustbench_rl.training.dqn_losses import ROBUST_LOSSES, QBatch, td_loss
from robustbench_rl.training.games import Transitions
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
    next_action: Tensor | None = None  # None leaves the choice to the target network


class DQN(OffPolicyLearner[Q]):
    network: Network

    def __init__(self, network: Network, settings: Q, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self.target = self.saved["target"] = copy.deepcopy(network).requires_grad_(False)
        self.replay = Replay(settings.buffer_size, self.games.obs, self.device)
        self._replays = has_graphs(self.device)
        self._replayed_scores, self._replayed_backward = Replayed(network), Replayed(self._backward, self.generator)

    def greedy_actions(self) -> NDArray[np.int64]:
        scores = self._replayed_scores if self._replays else self.network
        return scores(self.tensor(self.games.obs)).argmax(1).cpu().numpy()

    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        self.replay.add(action, step._replace(reward=step.reward.clip(-1, 1)), self.games.obs)

    def advance(self) -> None:
        period = self.steps // self.settings.target_every
        super().advance()
        if self.steps // self.settings.target_every > period:
            self.target.load_state_dict(self.network.state_dict())

    def update(self) -> None:
        settings = self.settings
        batch = self.replay.sample(settings.batch_size, settings.n_step, settings.gamma, self.rng)
        outcome = (torch.from_numpy(values).to(self.device) for values in (batch.action, batch.reward, batch.discount))
        steps = self.tensor(batch.obs), *outcome, self.tensor(batch.next_obs)
        if self._replays:  # a graph would keep the first eps and kappa, unless they are tensors
            ramps = torch.tensor([self.eps, self.kappa], device=self.device)
            self.apply_gradients(self._replayed_backward(*steps, ramps))
        else:
            self.descend(self._loss(Sample(*steps), self.eps, self.kappa))

    def _backward(self, *inputs: Tensor) -> Tensor:
        *steps, (eps, kappa) = inputs
        self.optimiser.zero_grad(set_to_none=False)  # each replay writes to the same memory
        return self.backward(self._loss(Sample(*steps), eps, kappa))

    def _loss(self, sample: Sample, eps: Tensor | float, kappa: Tensor | float) -> Tensor:
        settings, obs = self.settings, sample.obs
        if settings.double:
            with torch.no_grad():
                sample = sample._replace(next_action=self.network(sample.next_obs).argmax(1))
        standard, q, td_target = self.standard_loss(sample)
        if settings.robust == "none":
            return standard
        batch = QBatch(self.network, self.target, obs, self.network(obs) if q is None else q, sample.action, td_target)
        return kappa * standard + (1 - kappa) * ROBUST_LOSSES[settings.robust](batch, eps, settings, self.generator)

    def standard_loss(self, sample: Sample) -> tuple[Tensor, Tensor | None, Tensor]:
        """The loss, the Q-values if it computed them, and their TD targets."""
        values, chosen = self.target(sample.next_obs), sample.next_action
        ahead = values.amax(1) if chosen is None else values.gather(1, chosen[:, None]).squeeze(1)
        q, td_target = self.network(sample.obs), sample.reward + sample.discount * ahead
        return td_loss(q, sample.action, td_target), q, td_target
