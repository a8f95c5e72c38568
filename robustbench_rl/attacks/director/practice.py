"""The games in which a director learns: from an observation to a direction for the action, and on to a perturbation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.choosing import setting_towards
from robustbench_rl.attacks.episode import Perturb, Simulator, Trajectory
from robustbench_rl.attacks.timing import least_needed
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.choices import Choice

MOST_FEATURES = 96
_MOST_FITTED = 1024  # inputs
_LEAST_SPREAD = 0.05  # of the mean one, so that an entry which hardly varies in clean play is not blown up
_MOST_FEATURE = 10
_LAST_STEP = 0.25  # in eps; the first is all of it

Direct = Callable[[Tensor], Tensor]  # from inputs [B, D] on the CPU to directions [B, A]
Layers = Sequence[Tensor]  # the weight and the bias of each layer, with tanh between layers
_SURVEYED_GAMES = 4
_MOST_SURVEYED_VALUES = 50_000_000


class Features(NamedTuple):
    """The leading principal components of the standardised inputs: a true observation, then the agent's scores."""

    mean: Tensor
    projection: Tensor

    @classmethod
    def fit(cls, inputs: Tensor) -> "Features":
        inputs = inputs[:: len(inputs) // _MOST_FITTED + 1]
        mean, spread = inputs.mean(0), inputs.std(0, correction=0)
        spread = spread + _LEAST_SPREAD * spread.mean() + 1e-8
        _, sizes, axes = torch.linalg.svd((inputs - mean) / spread, full_matrices=False)
        usual_size = (sizes[:MOST_FEATURES].square().mean() / len(inputs)).sqrt().clamp(min=1e-3)
        return cls(mean, axes[:MOST_FEATURES].T / spread[:, None] / usual_size)

    def of(self, inputs: Tensor) -> Tensor:
        return ((inputs.to(self.mean) - self.mean) @ self.projection).clamp(-_MOST_FEATURE, _MOST_FEATURE)


def forward(layers: Layers, values: Tensor, activation: Callable[[Tensor], Tensor] = torch.tanh) -> Tensor:
    for at in range(0, len(layers), 2):
        values = F.linear(activation(values) if at else values, layers[at], layers[at + 1])
    return values


def named(prefix: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{at}": tensor for at, tensor in enumerate(tensors)}


def listed(prefix: str, learned: Mapping[str, Tensor]) -> list[Tensor]:
    """The list of tensors that `named` stored under this prefix."""
    count = sum(name.rpartition(".")[0] == prefix for name in learned)
    return [learned[f"{prefix}.{at}"] for at in range(count)]


def inputs_from(obs: Tensor, clean_scores: Tensor) -> Tensor:
    return torch.cat([obs.flatten(1), clean_scores.nan_to_num(neginf=0)], 1).cpu()


def pushing(direct: Direct, steps: int | None) -> Perturb:
    """Steepest steps through the policy, or a setting, which move its action as `direct` says."""

    def perturb(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        with torch.no_grad():
            direction = direct(inputs_from(obs, victim.clean_scores)).to(obs)
        if isinstance(victim._threat, Choice):
            choice = setting_towards(victim, obs, direction)
        else:
            loss, ball = victim._space.loss_towards(direction, victim.effects), victim._threat.ball(choice := obs, eps)
            for share_of_eps in _LAST_STEP ** np.linspace(0, 1, steps or victim._space.steering_steps):
                choice = ball.steepest_step(choice, victim.gradient(choice, loss), float(share_of_eps) * eps)
        return least_needed(victim, obs, eps, choice) if victim._is_rationed else choice

    return perturb


@dataclass
class Practice:
    simulator: Simulator
    gradient_steps: int | None
    steps: int = 0  # played so far
    games: int = 0

    def new_games(self, count: int) -> range:
        self.games += count
        return range(self.games - count, self.games)

    def step(self, live: Sequence[Trajectory], direct: Direct) -> list[Trajectory]:
        self.steps += len(live)
        return self.simulator.step(live, pushing(direct, self.gradient_steps))

    def returns(self, games: Sequence[int], direct: Callable[[Tensor, Tensor], Tensor], until: float) -> Tensor:
        """Play these games to their end, or to `until` steps. `direct` also gets each row's index in `games`."""
        live, places = self.simulator.start(games), torch.arange(len(games))
        totals = torch.zeros(len(games), dtype=torch.float64)
        while live:
            live = self.step(live, lambda inputs: direct(inputs, places))  # noqa: B023  (called at once)
            totals[places] = totals.new_tensor([each.total for each in live])
            going = [at for at, each in enumerate(live) if not each.ended and self.steps < until]
            live, places = [live[at] for at in going], places[going]
        return totals

    def survey(self, until: float) -> tuple[Tensor, float]:
        """A director's inputs in some clean play, and the mean size of a step's reward."""
        inputs, earned = list[Tensor](), 0.0

        def look(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
            inputs.append(inputs_from(obs, victim.clean_scores))
            return victim._threat.idle(obs)

        live = self.simulator.start(self.new_games(_SURVEYED_GAMES))
        while live:
            after = self.simulator.step(live, look)
            self.steps += len(live)
            earned += sum(abs(later.total - earlier.total) for earlier, later in zip(live, after, strict=True))
            enough = self.steps >= until or self.steps * inputs[0].shape[1] > _MOST_SURVEYED_VALUES
            live = [each for each in after if not (each.ended or enough)]
        return torch.cat(inputs), earned / self.steps
