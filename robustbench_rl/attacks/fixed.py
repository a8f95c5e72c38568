"""A fault that lasts: one setting for a whole episode, as in tests with a changed robot or a misaligned camera."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import BuiltInAttack
from robustbench_rl.attacks.episode import EpisodeAttack, Simulator, Trajectory
from robustbench_rl.attacks.trials import least_scoring
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.choices import ListedChoice, Setting

_STEPS_AT_ONCE = 64


@dataclass
class Fixed(EpisodeAttack):
    train_steps: int = 32_000
    deterministic = True
    needs_gradients = False
    cost = 1.0
    threats = (ListedChoice,)

    def advance(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> list[Trajectory]:
        return simulator.play(trajectories, _Held(tuple(simulator.learned["setting"].tolist())), _STEPS_AT_ONCE)

    def train(self, simulator: Simulator) -> Iterator[Mapping[str, Tensor]]:
        threat = simulator._threat
        assert isinstance(threat, ListedChoice)
        settings = torch.tensor(threat.settings(threat.radius(simulator._eps)))
        yield {"setting": least_scoring(settings, simulator, self.train_steps)}


@dataclass
class _Held(BuiltInAttack):
    setting: Setting
    deterministic = True

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        return obs.new_tensor(self.setting).repeat(len(obs), 1)
