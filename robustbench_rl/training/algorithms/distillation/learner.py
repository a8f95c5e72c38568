"""The learner for distillation: a teacher plays, and a student learns its actions."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.bounds.backends import TrainingBounds
from robustbench_rl.bounds.interval import Interval, score_bounds
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.networks.network import Network
from robustbench_rl.play.training_games import Transitions
from robustbench_rl.specs.catalogue import DEFENCES
from robustbench_rl.specs.learners import DistillSettings
from robustbench_rl.threats.linf import Linf
from robustbench_rl.training.algorithms.distillation.buffer import DistillationBuffer, Floats
from robustbench_rl.training.algorithms.distillation.students import keep_background_silent, student_of
from robustbench_rl.training.algorithms.off_policy import OffPolicyLearner
from robustbench_rl.training.defences.base import Minibatch
from robustbench_rl.training.defences.distill import Distill
from robustbench_rl.training.learner import Setup


class Distiller(OffPolicyLearner[DistillSettings]):
    """The teacher plays most games. The student plays the rest, so that it learns to mend its own slips."""

    network: Network
    threat: Linf

    def __init__(self, network: Network, settings: DistillSettings, setup: Setup) -> None:
        if not (settings.student or isinstance(network, Network)):
            raise UnsupportedError("A network of your own can only teach a new one. Choose that with --student.")
        self.teacher = copy.deepcopy(network).requires_grad_(False).to(setup.device).decision_layers()
        super().__init__(student_of(network, setup.env, settings), settings, setup)
        if settings.student:
            keep_background_silent(self.network, self.optimiser, lambda: self.radius)
        self._defence = DEFENCES[settings.robust].make(settings)
        self._bounds = TrainingBounds(self.network, self.threat, margins=True, clip_box=True)
        capacity = max(settings.buffer_size, settings.envs)
        appearance = self._appearance if settings.merge_frames else None
        self._buffer = DistillationBuffer(capacity, self.envs.obs, self.envs.actions, appearance)
        self._since_reward: list[list[int]] = [[] for _ in range(settings.envs)]  # each game's slots
        self._slips = np.zeros(settings.envs, np.int64)

    def _appearance(self, frames: NDArray[Any]) -> tuple[Floats, Floats]:
        ball = self.threat.ball(self.tensor(frames), self.threat.obs_range.radius(self.settings.eps))
        lower, upper = score_bounds(self.network.input_layers(), Interval.enclosing(ball))
        return lower.cpu().numpy(), upper.cpu().numpy()

    def greedy_actions(self, shown: Tensor) -> NDArray[np.int64]:
        obs = self.envs.obs
        slots = self._buffer.visit(obs, lambda frames: self.teacher(self.tensor(frames)).cpu().numpy())
        for path, slot in zip(self._since_reward, slots, strict=True):
            path.append(slot)
        actions: NDArray[np.int64] = self._buffer.scores[slots].argmax(1)
        if own := int(len(obs) * self.settings.student_share):
            actions[:own] = self.network(shown[:own]).argmax(1).cpu().numpy()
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
                self._buffer.settle(path)
            elif step.reward[game] < 0 and self._slips[game] > 1 and self.settings.merge_frames:
                self._buffer.reconsider(path, self.rng)
            path.clear()
        self._slips[step.ended] = 0

    def update(self) -> None:
        self.descend(self.loss())

    def loss(self) -> Tensor:
        slots = self._buffer.choose(self.settings.batch_size, self.rng)
        obs, teacher_scores = self.tensor(self._buffer.obs[slots]), self.tensor(self._buffer.scores[slots])
        batch = Minibatch(
            self.network,
            obs,
            teacher_scores.argmax(1),
            self.radius,
            self.generator,
            _scores=lambda: self.network.decision_layers()(obs),
            _bound=lambda batch: self._bounds.gaps(batch.obs, batch.eps, None),
            parent_scores=teacher_scores,
        )
        assert isinstance(self._defence, Distill)
        losses = self._defence.losses(batch)
        self._buffer.loss[slots] = losses.detach().cpu().numpy()
        return losses.mean()
