"""WocaR (Liang et al., 2022): a critic W of the return under the worst attack, which the policy is led to raise.

The bounds are at the eps of training, as in the paper. Its weights on states are left out, as in its authors' code.
"""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.learning.ppo import standardised
from robustbench_rl.networks.network import dense
from robustbench_rl.training.defences.base import Minibatch, Trainee
from robustbench_rl.training.defences.radial import Radial
from robustbench_rl.training.defences.sa import StateAdversarial

_LR = 4e-4
_POLYAK = 0.02  # the paper's is 0.001, over about twenty times as many updates
_HIDDEN = (64, 64)
_SEARCH_STEPS = 8  # for the worst box action; each crosses a quarter of what bounds allow
_SHARE_IN_Q = 0.05


@dataclass
class Wocar(StateAdversarial):
    """With discrete actions W is a copy of the agent's network. In a box it is an MLP of observation and action."""

    worst_weight: float
    _learns_in_loss = True

    def _prepare(self, trainee: Trainee) -> None:
        architecture, self._space = trainee.network.architecture, trainee.space
        online: nn.Module = copy.deepcopy(trainee.network)
        if not self._space.choices:
            inputs = math.prod(architecture.obs_shape) + architecture.actions
            online = nn.Sequential(*dense(inputs, _HIDDEN), nn.Linear(_HIDDEN[-1], 1))
        self.critic = nn.ModuleDict({"online": online, "target": copy.deepcopy(online).requires_grad_(False)})
        self.optimiser = torch.optim.Adam(online.parameters(), _LR)

    def q_loss(self, batch: Minibatch) -> Tensor:
        self._fit_critic(batch)
        return Radial().q_loss(batch)

    def policy_loss(self, batch: Minibatch) -> Tensor:
        self._fit_critic(batch)
        return super().policy_loss(batch)

    def gaussian_loss(self, batch: Minibatch) -> Tensor:
        self._fit_critic(batch)
        return super().gaussian_loss(batch)

    def _next_scores(self, next_obs: Tensor, q: Tensor) -> Tensor:
        return q.lerp(self.critic["online"](next_obs), _SHARE_IN_Q)

    @torch.no_grad()
    def _advantage(self, obs: Tensor, action: Tensor, advantage: Tensor, progress: float) -> Tensor:
        return advantage + progress * self.worst_weight * standardised(self._value("online", obs, action))

    def _value(self, which: str, obs: Tensor, action: Tensor) -> Tensor:
        if self._space.choices:
            return self.critic[which](obs).gather(1, action[:, None]).squeeze(1)
        return self.critic[which](torch.cat([obs.flatten(1), self._space.greedy(action)], 1)).squeeze(1)

    def _fit_critic(self, batch: Minibatch) -> None:
        self.optimiser.zero_grad()
        F.smooth_l1_loss(self._value("online", batch.obs, batch.action), self.critic_target(batch)).backward()
        self.optimiser.step()
        with torch.no_grad():
            for slow, quick in zip(self.critic["target"].parameters(), self.critic["online"].parameters(), strict=True):
                slow.lerp_(quick, _POLYAK)

    @torch.no_grad()
    def critic_target(self, batch: Minibatch) -> Tensor:
        """r + gamma min W(s', a'), over the actions that bounds leave possible at s'."""
        assert batch._bounds
        reward, discount, next_obs = batch.outcome
        if self._space.choices:
            possible = (batch._bounds().gaps(next_obs, batch.eps, None) >= 0).all(2)
            values = self.critic["target"](next_obs)
            return reward + discount * values.where(possible, values.amax(1, keepdim=True)).amin(1)
        lower, upper = map(self._space.greedy, batch._bounds().scores(next_obs, batch.eps, None))
        action = lower.lerp(upper, 0.5)
        for _ in range(_SEARCH_STEPS):
            with torch.enable_grad():
                (slope,) = torch.autograd.grad(self._value("target", next_obs, action.requires_grad_()).sum(), action)
            action = (action - 2 / _SEARCH_STEPS * (upper - lower) * slope.sign()).clamp(lower, upper)
        return reward + discount * self._value("target", next_obs, action)
