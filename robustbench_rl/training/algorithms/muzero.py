"""MuZero's learner: play by tree search, and fit the model, unrolled, to what the searches found."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.agents.muzero import tree_search
from robustbench_rl.networks.muzero import MuZeroNetwork, two_hot
from robustbench_rl.play.training_games import Transitions
from robustbench_rl.specs.learners import MuZeroSettings
from robustbench_rl.training import schedules
from robustbench_rl.training.algorithms.demonstrator import load_demonstrator
from robustbench_rl.training.algorithms.off_policy import OffPolicyLearner
from robustbench_rl.training.algorithms.replay_buffer import ReplayBuffer, Segment
from robustbench_rl.training.learner import Setup


class Targets(NamedTuple):
    """The value targets along each unrolled sample. Each is [B, unroll + 1]."""

    value: NDArray[np.float32]
    known: NDArray[np.bool_]  # False beyond the stored steps of an episode that did not terminate


def value_targets(segment: Segment, unroll: int, n_step: int, gamma: float) -> Targets:
    """n-step returns that bootstrap from the searches' values, which are each step's last extra.

    The segment is `unroll + n_step + 1` long. Past a terminal state the game stands still and earns nothing.
    """
    steps, starts = np.arange(segment.acted.shape[1]), np.arange(unroll + 1)
    last = np.where(segment.terminated, steps[-1], segment.acted.sum(1) - 1)[:, None]  # the last with a known value
    ends = np.minimum(starts + n_step, last)
    ahead = steps - starts[:, None]
    weights = ((ahead >= 0) & (steps < ends[..., None])) * gamma ** ahead.clip(0)
    bootstrap = gamma ** (ends - starts).clip(0) * np.take_along_axis(segment.extras[..., -1], ends, 1)
    return Targets(((weights * segment.reward[:, None]).sum(2) + bootstrap).astype(np.float32), starts <= last)


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return -(target * logits.log_softmax(-1)).sum(-1)


class MuZero(OffPolicyLearner[MuZeroSettings]):
    network: MuZeroNetwork

    def __init__(self, network: MuZeroNetwork, settings: MuZeroSettings, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        # A parent's card gives way to this run's discount and simulations.
        network.planner = network.planner.model_copy(update=settings.model_dump(include={"gamma", "simulations"}))
        network.architecture = network.architecture.model_copy(update={"planner": network.planner})
        self.replay = ReplayBuffer(settings.buffer_size, self.envs.obs, self.device, extras=self.envs.actions + 1)
        source = settings.demonstrator
        self._demonstrator = load_demonstrator(source, setup.env).policy.to(self.device) if source else None

    def greedy_actions(self, shown: Tensor) -> NDArray[np.int64]:
        """Drawn from the visit counts, more and more sharply."""
        settings = self.settings
        noise = self.rng.dirichlet([settings.root_noise] * self.envs.actions, settings.envs)
        found = tree_search(self.network, shown, settings.simulations, noise)
        shares = found.visits / settings.simulations
        if self._demonstrator and self.steps < settings.demonstrated_share * settings.steps:
            shares = np.eye(self.envs.actions)[self._demonstrator.scores(shown, None).argmax(1).cpu().numpy()]
        self._extras = np.column_stack([shares, found.value])
        temperature = schedules.linear(1, settings.temperature_end, self.steps / settings.steps)
        weights = (shares / shares.max(1, keepdims=True)) ** (1 / temperature)
        return np.asarray((weights / self.rng.exponential(size=weights.shape)).argmax(1))

    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        self.replay.add(action, step, self.envs.obs, self._extras)

    def update(self) -> None:
        self.descend(self.loss())

    def loss(self) -> Tensor:
        settings, unroll = self.settings, self.settings.unroll
        segment = self.replay.segments(
            self.replay.draw_uniformly(settings.batch_size, self.rng), unroll + settings.n_step + 1, unroll + 1
        )
        targets = value_targets(segment, unroll, settings.n_step, settings.gamma)
        actions = np.where(
            segment.acted, segment.action, self.rng.integers(self.envs.actions, size=segment.action.shape)
        )
        action, reward, policy, value, known = (
            torch.from_numpy(values[:, : unroll + 1]).to(self.device).transpose(0, 1)
            for values in (actions, segment.reward, segment.extras[..., :-1], *targets)
        )
        states, rewards = [self.network.represent(self.tensor(segment.obs[:, 0]))], []
        for step in range(unroll):
            # Half of each state's gradient passes back, so that it does not grow with the depth.
            state = torch.lerp(states[-1], states[-1].detach(), 0.5) if step else states[-1]
            after, predicted = self.network.imagine(state, action[step])
            states.append(after)
            rewards.append(predicted)
        logits, values = (part.unflatten(0, (unroll + 1, -1)) for part in self.network.predict(torch.cat(states)))
        bins = values.shape[-1]
        losses = _cross_entropy(logits, policy) + settings.value_weight * _cross_entropy(values, two_hot(value, bins))
        losses, reward_losses = losses * known, _cross_entropy(torch.stack(rewards), two_hot(reward[:-1], bins))
        total = losses[0].mean() + losses[1:].mean() + (reward_losses * known[:-1]).mean()
        if settings.consistency_weight:
            total = total + settings.consistency_weight * self._inconsistency(torch.stack(states[1:], 1), segment)
        return total

    def _inconsistency(self, imagined: Tensor, segment: Segment) -> Tensor:
        """How far imagined states [B, unroll, S] lie from those of the frames that really followed (Ye et al., 2021).

        Rewards alone take very long to teach what each action does.
        """
        with torch.no_grad():
            real = self.network.represent(self.tensor(segment.obs[:, 1:]).flatten(0, 1))
        acted = torch.from_numpy(segment.acted[:, : imagined.shape[1]]).to(self.device)
        return ((imagined - real.view_as(imagined)).square().mean(2) * acted).mean() / (real.var(0).mean() + 1e-4)
