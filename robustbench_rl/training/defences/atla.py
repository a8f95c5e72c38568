"""ATLA (Zhang et al., 2021): the agent plays against an adversary that learns by PPO to lower its return.

The adversary writes the perturbation itself, or as a director says which way to push the action (PA-ATLA: Sun et al.,
2022). Both sides learn from the same games, where the papers play them by turns.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import Attack
from robustbench_rl.attacks.director.practice import pushing
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.learning.normalising import RewardScale
from robustbench_rl.learning.ppo import advantages, clipped_surrogate, standardised
from robustbench_rl.networks.network import dense
from robustbench_rl.training.defences.base import PlayedStep, Trainee
from robustbench_rl.training.defences.sa import StateAdversarial

_HIDDEN = (64, 64)
_ROLLOUT_STEPS = 64  # beside a learner that has no rollouts of its own
_EPOCHS, _BATCH_SIZE, _CLIP, _LAMBDA, _MOST_NORM = 4, 512, 0.2, 0.95, 0.5


class _Move(NamedTuple):
    """One step of every attacked game."""

    obs: Tensor
    output: Tensor
    reward: Tensor  # the adversary's
    ended: Tensor


class Adversary(nn.Module):
    """A Gaussian policy on the true observation, and its critic."""

    def __init__(self, inputs: int, outputs: int, games: int, gamma: float) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Flatten(), *dense(inputs, _HIDDEN, nn.Tanh), nn.Linear(_HIDDEN[-1], size))
            for size in (outputs, 1)
        )
        self.log_std, self.reward_scale, self.gamma = (
            nn.Parameter(torch.zeros(outputs)),
            RewardScale(games, gamma),
            gamma,
        )

    def log_prob(self, obs: Tensor, output: Tensor) -> Tensor:
        """Up to a constant."""
        return -(((output - self.actor(obs)) / self.log_std.exp()).square() / 2 + self.log_std).sum(1)


@dataclass
class Atla(StateAdversarial):
    """With kappa below 1 the agent also has the loss of `sa`, which is the paper's ATLA-SA."""

    adversary: str
    adversary_lr: float
    attacked_share: float
    _needs_shown = True

    def _prepare(self, trainee: Trainee) -> None:
        architecture, settings, self._generator = trainee.network.architecture, trainee.settings, trainee.generator
        self.attacked_share = self.attacked_share or 1
        inputs, games = math.prod(architecture.obs_shape), math.ceil(self.attacked_share * settings.envs)
        outputs = architecture.actions if self.adversary == "director" else inputs
        self.rival, self.attack = Adversary(inputs, outputs, games, settings.gamma), _Plays(self)
        self.optimiser = torch.optim.Adam(self.rival.parameters(), self.adversary_lr)
        self._moves, self._rollout_steps = list[_Move](), getattr(settings, "rollout_steps", _ROLLOUT_STEPS)

    @torch.no_grad()
    def draw_output(self, obs: Tensor) -> Tensor:
        mean = self.rival.actor(obs)
        self._output: Tensor = mean + self.rival.log_std.exp() * torch.empty_like(mean).normal_(
            generator=self._generator
        )
        return self._output

    def after_step(self, step: PlayedStep) -> None:
        games = len(self._output)
        ended = step.ended | step.terminated
        self._moves.append(_Move(step.obs[:games], self._output, -step.reward[:games], ended[:games]))
        if len(self._moves) == self._rollout_steps:
            self._learn(_Move(*map(torch.stack, zip(*self._moves, strict=True))), step.next_obs[:games])
            self._moves = []

    def _learn(self, moves: _Move, last_obs: Tensor) -> None:
        """One iteration of PPO. `moves` are [T, N, ...]."""
        rival, obs, output = self.rival, moves.obs.flatten(0, 1), moves.output.flatten(0, 1)
        with torch.no_grad():
            value = rival.critic(torch.cat([obs, last_obs])).view(-1, len(last_obs))
            reward = rival.reward_scale(moves.reward, moves.ended)
            advantage = advantages(reward, value, moves.ended, rival.gamma, _LAMBDA)
            target, advantage = (value[:-1] + advantage).flatten(), standardised(advantage.flatten())
            before = rival.log_prob(obs, output)
        for _ in range(_EPOCHS):
            order = torch.randperm(len(obs), generator=self._generator, device=obs.device)
            for rows in order.chunk(max(len(obs) // _BATCH_SIZE, 1)):
                ratio = (rival.log_prob(obs[rows], output[rows]) - before[rows]).clamp(max=5).exp()
                value_loss = F.mse_loss(rival.critic(obs[rows]).squeeze(1), target[rows])
                self.optimiser.zero_grad()
                (value_loss / 2 - clipped_surrogate(ratio, advantage[rows], _CLIP).mean()).backward()
                nn.utils.clip_grad_norm_(rival.parameters(), _MOST_NORM)
                self.optimiser.step()


class _Plays(Attack):
    def __init__(self, defence: Atla) -> None:
        self._defence = defence

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        output = self._defence.draw_output(obs)
        if self._defence.adversary == "director":
            return pushing(lambda inputs: output, None)(victim, obs, eps, rng)
        return victim._threat.ball(obs, eps).project(obs + eps * output.clamp(-1, 1).view_as(obs))
