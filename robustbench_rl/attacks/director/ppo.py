"""A director with two hidden layers, trained by PPO to lower the agent's return.

It is told the worth of each step, so it finds the many small pushes that slow an agent which never falls.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.attacks.director.practice import Features, Layers, Practice, forward, listed, named
from robustbench_rl.attacks.episode import Trajectory
from robustbench_rl.learning.ppo import advantages, clipped_surrogate

_GAMES, _ROLLOUT_STEPS = 32, 128
_HIDDEN = (64, 64)
_EPOCHS, _BATCH_SIZE, _LR, _CLIP = 8, 512, 3e-3, 0.3
_GAMMA, _LAMBDA = 0.98, 0.85
_VALUE_SCALE = 10  # in usual rewards
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class _Rollout(NamedTuple):
    """[T, N, ...]. Directions have noise of deviation 1, so their mean's length sets how much is explored."""

    features: Tensor
    mean: Tensor
    direction: Tensor
    reward: Tensor
    played: Tensor
    terminated: Tensor


class DirectorPPO:
    def __init__(
        self, features: Features, actions: int, usual_reward: float, learned: Mapping[str, Tensor], seed: int
    ) -> None:
        self._features, self._actions, self._usual_reward = features, actions, usual_reward or 1.0
        self._generator, inputs = torch.Generator().manual_seed(seed), features.projection.shape[1]
        self._actor = [each.clone() for each in listed("ppo.actor", learned)] or self._new_layers(inputs, actions)
        self._critic = [each.clone() for each in listed("ppo.critic", learned)] or self._new_layers(inputs, 1)
        self._weights = [each.requires_grad_() for each in (*self._actor, *self._critic)]
        self._optimiser = torch.optim.Adam(self._weights, _LR, fused=True)
        for moment in _MOMENTS:
            for weight, stored in zip(self._weights, listed(f"ppo.{moment}", learned), strict=False):
                self._optimiser.state[weight][moment] = stored.clone()

    def _new_layers(self, inputs: int, outputs: int) -> list[Tensor]:
        layers = []
        for before, after in pairwise((inputs, *_HIDDEN, outputs)):
            layers += [torch.randn(after, before, generator=self._generator) / (3 * before) ** 0.5, torch.zeros(after)]
        layers[-2] *= 0.01
        return layers

    def learn(self, practice: Practice, until: float, progress: float) -> None:
        """Train on new games until half of them have ended. The learning rate falls once `progress` passes a half."""
        self._generator.manual_seed((practice.simulator.attack_seed << 32) + practice.games)
        self._optimiser.param_groups[0]["lr"] = _LR * min(max(2 * (1 - progress), 0.1), 1)
        live = dict(enumerate(practice.simulator.start(practice.new_games(_GAMES))))
        while len(live) > _GAMES / 2 and practice.steps < until:
            self._update(self._play(practice, live, until))

    def _play(self, practice: Practice, live: dict[int, Trajectory], until: float) -> _Rollout:
        """Play one rollout. Games that end are removed from `live`."""
        shape, inputs = (_ROLLOUT_STEPS, _GAMES), self._features.projection.shape[1]
        vectors = (torch.zeros(*shape, size) for size in (inputs, self._actions, self._actions))
        features, mean, direction = vectors
        reward, (played, terminated) = torch.zeros(shape), torch.zeros(2, *shape, dtype=torch.bool)
        for t in range(_ROLLOUT_STEPS):
            if not live or practice.steps >= until:
                break
            at = t, torch.tensor(list(live))

            def direct(inputs: Tensor, at: tuple[int, Tensor] = at) -> Tensor:
                features[at] = seen = self._features.of(inputs)
                mean[at] = wanted = forward(self._actor, seen)
                direction[at] = taken = wanted + torch.randn(wanted.shape, generator=self._generator)
                return taken

            after = dict(zip(live, practice.step(list(live.values()), direct), strict=True))
            reward[at] = torch.tensor([after[game].total - live[game].total for game in live]) / self._usual_reward
            played[at], terminated[at] = True, torch.tensor([e.ended and not e.truncated for e in after.values()])
            live.clear()
            live |= {game: each for game, each in after.items() if not each.ended}
        return _Rollout(features, mean, direction, reward, played, terminated)

    def _value(self, features: Tensor) -> Tensor:
        """The agent's, under this director."""
        return _VALUE_SCALE * forward(self._critic, features).squeeze(-1)

    def _update(self, rollout: _Rollout) -> None:
        goes_on = F.pad(rollout.played[1:], (0, 0, 0, 1))
        known = goes_on | rollout.terminated  # a step whose future was cut off teaches nothing
        if known.sum() < 2:
            return

        def estimates(value: Tensor, gae_lambda: float) -> Tensor:
            return advantages(rollout.reward, F.pad(value, (0, 0, 0, 1)), ~goes_on, _GAMMA, gae_lambda, known)[known]

        with torch.no_grad():
            if not self._optimiser.state:  # start the critic at the usual return
                self._critic[-1] += estimates(0 * rollout.reward, 1).mean() / _VALUE_SCALE
            advantage = estimates(value := self._value(rollout.features), _LAMBDA)
        features, direction, target = rollout.features[known], rollout.direction[known], value[known] + advantage
        harm = (advantage.mean() - advantage) / (advantage.std() + 1e-8)
        old_log_prob = -(direction - rollout.mean[known]).square().sum(1) / 2

        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(harm), generator=self._generator).chunk(max(len(harm) // _BATCH_SIZE, 1)):
                with torch.enable_grad():
                    log_prob = -(direction[rows] - forward(self._actor, features[rows])).square().sum(1) / 2
                    ratio = (log_prob - old_log_prob[rows]).clamp(max=5).exp()
                    surrogate = clipped_surrogate(ratio, harm[rows], _CLIP)
                    loss = F.smooth_l1_loss(self._value(features[rows]), target[rows], beta=3) - surrogate.mean()
                    self._optimiser.zero_grad()
                    loss.backward()
                self._optimiser.step()

    def layers(self) -> Layers:
        return [each.detach().clone() for each in self._actor]

    def state(self) -> dict[str, Tensor]:
        found = named("ppo.actor", self._actor) | named("ppo.critic", self._critic)
        for moment in _MOMENTS if self._optimiser.state else ():
            found |= named(f"ppo.{moment}", [self._optimiser.state[weight][moment] for weight in self._weights])
        return found
