"""What the learners that train from stored steps share."""

from abc import abstractmethod
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.play.loop import Turn
from robustbench_rl.play.training_games import RandomActions, Transitions
from robustbench_rl.specs.learners import ReplaySettings
from robustbench_rl.training import schedules
from robustbench_rl.training.learner import Learner, Setup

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
        self._turn_under_way: Turn | None = None

    @abstractmethod
    def update(self) -> None:
        """Learn from a fresh sample of the stored steps."""

    @abstractmethod
    def remember(self, action: NDArray[np.int64], step: Transitions) -> None:
        """Store the step that the games have just taken."""

    @abstractmethod
    def greedy_actions(self, shown: Tensor) -> NDArray[np.int64]:
        """The agent's actions, before exploration, for what it is shown of the games now."""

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
        turn = self._turn_under_way or self.start_step(self._explore_or_act)
        self.remember(turn.action.cpu().numpy(), self.finish_step(turn))
        self._turn_under_way = self.start_step(self._explore_or_act)

    def _explore_or_act(self, shown: Tensor) -> Tensor:
        settings = self.settings
        share = schedules.linear(settings.explore_start, settings.explore_end, self.steps / settings.explore_steps)
        random = self._exploration.draw(share)
        return torch.from_numpy(np.where(random < 0, self.greedy_actions(shown), random)).to(shown.device)
