"""Double DQN with n-step returns."""

import copy
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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
    next_action: Tensor | None  # None leaves the choice to the target network


class DQN(OffPolicyLearner[Q]):
    network: Network

    def __init__(self, network: Network, settings: Q, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self.target = self.saved["target"] = copy.deepcopy(network).requires_grad_(False)
        self.replay = Replay(settings.buffer_size, self.games.obs, self.device)

    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        self.replay.add(action, step._replace(reward=step.reward.clip(-1, 1)), self.games.obs)

    def advance(self) -> None:
        period = self.steps // self.settings.target_every
        super().advance()
        if self.steps // self.settings.target_every > period:
            self.target.load_state_dict(self.network.state_dict())

    def loss(self) -> Tensor:
        settings = self.settings
        batch = self.replay.sample(settings.batch_size, settings.n_step, settings.gamma, self.rng)
        obs, next_obs = self.tensor(batch.obs), self.tensor(batch.next_obs)
        action, reward, discount = (
            torch.from_numpy(values).to(self.device) for values in (batch.action, batch.reward, batch.discount)
        )
        with torch.no_grad():
            next_action = self.network(next_obs).argmax(1) if settings.double else None
        standard, q, td_target = self.standard_loss(Sample(obs, action, reward, discount, next_obs, next_action))
        if settings.robust == "none":
            return standard
        sample = QBatch(self.network, self.target, obs, self.network(obs) if q is None else q, action, td_target)
        robust = ROBUST_LOSSES[settings.robust](sample, self.eps, settings, self.generator)
        return self.kappa * standard + (1 - self.kappa) * robust

    def standard_loss(self, sample: Sample) -> tuple[Tensor, Tensor | None, Tensor]:
        """The loss, the Q-values if it computed them, and their TD targets."""
        values, chosen = self.target(sample.next_obs), sample.next_action
        ahead = values.amax(1) if chosen is None else values.gather(1, chosen[:, None]).squeeze(1)
        q, td_target = self.network(sample.obs), sample.reward + sample.discount * ahead
        return td_loss(q, sample.action, td_target), q, td_target
