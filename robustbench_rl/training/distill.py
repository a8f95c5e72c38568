"""Interval-bound distillation: make the parent's actions provably the only possible ones."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.bounds.interval import box, gap_bounds, score_bounds
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.networks.network import Network
from robustbench_rl.training.agent_settings import DistillSettings
from robustbench_rl.training.games import Transitions
from robustbench_rl.training.learner import OffPolicyLearner, Setup
from robustbench_rl.training.lessons import Floats, Lessons
from robustbench_rl.training.students import keep_background_silent, student_of


def distillation_loss(overlap: Tensor, teacher_scores: Tensor, scale: float, gap_floor: float) -> Tensor:
    """Cross-entropy [B] of the teacher's action at the worst-case scores.

    `overlap[b, a]` bounds score(a) - score(teacher's action) from above. A wrong action counts in
    proportion to what the teacher thinks it loses, relative to the batch's mean loss.
    """
    best, action = teacher_scores.max(1, keepdim=True)
    gap = best - teacher_scores
    weight = (gap / gap.mean().clamp(min=1e-12) + gap_floor).scatter(1, action, 1.0)
    return (scale * overlap + weight.log()).logsumexp(1)


class Distiller(OffPolicyLearner[DistillSettings]):
    """The teacher plays most games. The student plays the rest, so that it learns to mend its own slips."""

    network: Network

    def __init__(self, network: Network, settings: DistillSettings, setup: Setup) -> None:
        if not (settings.student or isinstance(network, Network)):
            raise UnsupportedError("A network of your own can only teach a new one. Choose that with --student.")
        self.teacher = copy.deepcopy(network).requires_grad_(False).to(setup.device).decision_layers()
        super().__init__(student_of(network, setup.env, settings), settings, setup)
        if settings.student:
            keep_background_silent(self.network, self.optimiser, lambda: self.eps)
        capacity = max(settings.buffer_size, settings.envs)
        appearance = self._appearance if settings.merge_frames else None
        self._lessons = Lessons(capacity, self.games.obs, self.games.actions, appearance)
        self._since_reward: list[list[int]] = [[] for _ in range(settings.envs)]  # each game's slots
        self._slips = np.zeros(settings.envs, np.int64)

    def _appearance(self, frames: NDArray[Any]) -> tuple[Floats, Floats]:
        lower, upper = score_bounds(self.network.input_layers(), box(self.tensor(frames), self.settings.eps / 255))
        return lower.cpu().numpy(), upper.cpu().numpy()

    def greedy_actions(self) -> NDArray[np.int64]:
        obs = self.games.obs
        slots = self._lessons.visit(obs, lambda frames: self.teacher(self.tensor(frames)).cpu().numpy())
        for path, slot in zip(self._since_reward, slots, strict=True):
            path.append(slot)
        actions: NDArray[np.int64] = self._lessons.scores[slots].argmax(1)
        if own := int(len(obs) * self.settings.student_share):
            actions[:own] = self.network(self.tensor(obs[:own])).argmax(1).cpu().numpy()
        return actions

    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        """The frames are stored already. What is left is to mend the damage that merging them does.

        Merged frames push the teacher off its path, and a game without chance can repeat a slip for ever.
        So from an episode's second negative reward on, we try another action on the way to it.
        """
        self._slips += step.reward < 0
        for game in np.flatnonzero((step.reward != 0) | step.ended):
            path = self._since_reward[game]
            if step.reward[game] > 0:
                self._lessons.settle(path)
            elif step.reward[game] < 0 and self._slips[game] > 1 and self.settings.merge_frames:
                self._lessons.reconsider(path, self.rng)
            path.clear()
        self._slips[step.ended] = 0

    def update(self) -> None:
        self.descend(self.loss())

    def loss(self) -> Tensor:
        settings, layers = self.settings, self.network.decision_layers()
        slots = self._lessons.choose(settings.batch_size, self.rng)
        obs, scores = (
            self.tensor(self._lessons.obs[slots]),
            torch.from_numpy(self._lessons.scores[slots]).to(self.device),
        )
        rows, action = torch.arange(len(obs)), scores.argmax(1)
        if self.eps:
            overlap = gap_bounds(layers, box(obs, self.eps)).upper[rows, :, action]
        else:  # the same, at half the cost
            own = layers(obs)
            overlap = own - own[rows, action, None]
        losses = distillation_loss(overlap, scores, settings.margin_scale, settings.gap_floor)
        self._lessons.loss[slots] = losses.detach().cpu().numpy()
        return losses.mean()
