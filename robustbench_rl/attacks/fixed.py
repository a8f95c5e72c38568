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
_VECTOR_STEPS, _IMAGE_STEPS = 256_000, 8_000


@dataclass
class Fixed(EpisodeAttack):
    train_steps: int | None = None  # by default fewer on images, whose steps cost more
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
        usual = _VECTOR_STEPS if len(simulator._game.obs_shape) == 1 else _IMAGE_STEPS
        yield {"setting": least_scoring(settings, simulator, self.train_steps or usual)}


@dataclass
class _Held(BuiltInAttack):
    setting: Setting
    deterministic = True

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        return obs.new_tensor(self.setting).repeat(len(obs), 1)
