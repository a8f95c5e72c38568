"""Interval-bound distillation: make the parent's actions provably the only possible ones."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.bounds.interval import box, gap_bounds
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.evaluation.rollout import frame_key
from robustbench_rl.networks.network import Network
from robustbench_rl.training.games import Transitions
from robustbench_rl.training.learner import OffPolicyLearner
from robustbench_rl.training.settings import DistillSettings

_LOSS_FLOOR = 0.02  # so that frames already mastered are still revisited


def distillation_loss(overlap: Tensor, teacher_scores: Tensor, scale: float, gap_floor: float) -> Tensor:
    """Cross-entropy [B] of the teacher's action at the worst-case scores.

    `overlap[b, a]` bounds score(a) - score(teacher's action) from above. A wrong action counts in
    proportion to what the teacher thinks it loses, relative to the batch's mean loss.
    """
    best, action = teacher_scores.max(1, keepdim=True)
    gap = best - teacher_scores
    weight = (gap / gap.mean().clamp(min=1e-12) + gap_floor).scatter(1, action, 1.0)
    return (scale * overlap + weight.log()).logsumexp(1)


class Frames:
    """Distinct frames, sampled by how often they are met and how badly the student does on them."""

    def __init__(self, capacity: int, like: NDArray[Any]) -> None:
        self.obs = np.zeros((capacity, *like.shape[1:]), like.dtype)
        self.loss, self._visits = np.zeros(capacity), np.zeros(capacity)
        self._slots: dict[bytes, int] = {}  # oldest first

    def add(self, batch: NDArray[Any]) -> None:
        for obs in batch:
            key = frame_key(obs)
            slot = self._slots.pop(key, None)
            if slot is None:
                full = len(self._slots) == len(self.obs)
                slot = self._slots.pop(next(iter(self._slots))) if full else len(self._slots)
                self.obs[slot], self.loss[slot], self._visits[slot] = obs, 1.0, 0
            self._slots[key] = slot
            self._visits[slot] += 1

    def choose(self, size: int, rng: np.random.Generator) -> NDArray[np.int64]:
        count = len(self._slots)
        cumulative = np.cumsum(np.sqrt(self._visits[:count] * (self.loss[:count] + _LOSS_FLOOR)))
        return np.searchsorted(cumulative, rng.random(size) * cumulative[-1])


class Distiller(OffPolicyLearner[DistillSettings]):
    """The teacher plays most games. The student plays the rest, so that it learns to mend its own slips."""

    def __init__(
        self, network: Network, env: EnvSpec, settings: DistillSettings, device: torch.device, steps: int
    ) -> None:
        super().__init__(network, env, settings, device, steps)
        self.teacher = self.saved["teacher"] = copy.deepcopy(network).requires_grad_(False)
        self._frames = Frames(settings.buffer_size, self.games.obs)
        self._frames.add(self.games.obs)

    def greedy_actions(self, obs: Tensor) -> Tensor:
        own = int(len(obs) * self.settings.student_share)
        return torch.cat(
            [net(part).argmax(1) for net, part in ((self.network, obs[:own]), (self.teacher, obs[own:])) if len(part)]
        )

    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        self._frames.add(self.games.obs)

    def loss(self) -> Tensor:
        settings = self.settings
        slots = self._frames.choose(settings.batch_size, self.rng)
        obs = self.tensor(self._frames.obs[slots])
        scores = self.teacher.decision_layers()(obs)
        gaps = gap_bounds(self.network.decision_layers(), box(obs, self.eps))
        overlap = gaps.upper[torch.arange(len(obs)), :, scores.argmax(1)]
        losses = distillation_loss(overlap, scores, settings.margin_scale, settings.gap_floor)
        self._frames.loss[slots] = losses.detach().cpu().numpy()
        return losses.mean()
