"""What the learners that train from stored steps share."""

from abc import abstractmethod
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.training import schedules
from robustbench_rl.training.learner import Learner, Setup
from robustbench_rl.training.settings.learners import ReplaySettings
from robustbench_rl.training.vector_env import RandomActions, Transitions

R = TypeVar("R", bound=ReplaySettings)


class OffPolicyLearner(Learner[R]):
    """Plays greedily with some exploration, and updates from stored steps.

    The next actions are chosen before the updates, so that games in other processes step meanwhile.
    """

    PLAYS_WHILE_LEARNING = True

    def __init__(self, network: CardNetwork, settings: R, setup: Setup) -> None:
        super().__init__(network, settings, setup)
        self._exploration = RandomActions(self.envs, settings.explore_repeat, self.rng, settings.explore_zeta)
        # Checkpoints leave the buffer out, so a resumed run first refills part of it, uncounted.
        self._refill = min(self.steps, settings.buffer_size // 2)
        self._announced: NDArray[np.int64] | None = None

    @abstractmethod
    def update(self) -> None:
        """Learn from a fresh sample of the stored steps."""

    @abstractmethod
    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        """Store the step that the games have just taken."""

    @abstractmethod
    def greedy_actions(self) -> NDArray[np.int64]:
        """For the frames that the games show now."""

    def advance(self) -> None:
        self._play()
        if self._refill > 0:
            self._refill -= self.settings.envs
            return
        before, self.steps = self.steps, self.steps + self.settings.envs
        if self.steps >= self.settings.first_update():
            every = self.settings.train_every
            for _ in range(int(self.steps // every - before // every)):
                self.update()

    def _play(self) -> None:
        action = self._announce() if self._announced is None else self._announced
        self.remember(action, self.envs.finish_step())
        self._announced = self._announce()

    def _announce(self) -> NDArray[np.int64]:
        settings = self.settings
        share = schedules.linear(settings.explore_start, settings.explore_end, self.steps / settings.explore_steps)
        random = self._exploration.draw(share)
        with torch.no_grad():
            action = np.where(random < 0, self.greedy_actions(), random)
        self.envs.start_step(action)
        return action
