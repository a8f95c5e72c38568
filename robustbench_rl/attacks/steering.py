"""Attacks that aim at what an action does, since a flip between actions with one effect changes nothing."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.graphs import in_a_graph
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import acts_greedily
from robustbench_rl.attacks.ascent import limits, per_row
from robustbench_rl.attacks.base import Attack, Victim
from robustbench_rl.attacks.losses import margin
from robustbench_rl.attacks.race import Race, run_race
from robustbench_rl.attacks.unmasking import Unmasked

_FIRST_STEP, _LAST_STEP = 1.5, 0.2  # in eps
_MOMENTUM = 0.5


@dataclass
class Steer(Attack):
    """Towards the actions with the effect `target`, or without one, away from the clean action's effect."""

    steps: int = 20
    target: int | None = None
    deterministic = True

    def __post_init__(self) -> None:
        self.cost = self.steps

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        effects = victim.effects
        if self.target is None:
            wanted = effects != effects[victim.action][:, None]
        else:
            wanted = (effects == self.target).expand(len(obs), -1)
        # Where the best score is the action, reaching the target is all that matters.
        settles = self.target is not None and acts_greedily(victim._runner.policy)
        # Noise wakes units that the clean observation leaves dead. It is always the same, so outcomes can be cached.
        noise = torch.rand(obs.shape[1:], generator=torch.Generator().manual_seed(0)).to(obs.device)
        start, search = obs + eps * (2 * noise - 1), partial(self._search, settles)
        return run_race(victim, ("steer", settles), self.steps, search, obs, eps, start, wanted)

    def _search(self, settles: bool, victim: Victim, obs: Tensor, eps: Tensor, start: Tensor, wanted: Tensor) -> Tensor:
        race, lead, (low, high) = Race(victim, obs), margin(victim.clean_scores, wanted), limits(obs, eps)
        state = (obs, lead, start.clamp(low, high), torch.zeros_like(obs), low, high, eps, wanted)
        left = race.end(lead > 0, obs, *state) if settles else state
        for size in [*np.geomspace(_FIRST_STEP, _LAST_STEP, self.steps).tolist(), None]:
            answer, lead, point, direction, low, high, eps, wanted = left
            if not len(point):
                break
            scores, slope = (race.victim.scores(point), None) if size is None else _slope(race.victim, point, wanted)
            value = margin(scores, wanted)
            better = value >= lead
            answer, lead = point.where(per_row(better, point), answer), value.where(better, lead)
            if slope is None or size is None:
                break
            direction = slope.add_(direction, alpha=_MOMENTUM)
            ahead = torch.addcmul(point, direction.sign(), size * eps).clamp_(low, high)
            state = (answer, lead, ahead, direction, low, high, eps, wanted)
            left = race.end(_reached(race.victim, point, wanted, value > 0), point, *state) if settles else state
        return race.finish(answer)


def _slope(victim: Victim, point: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The scores, and the margin's gradient with its largest entry scaled to 1."""
    scores, slope = victim._scores_and_gradient(point, lambda z: margin(z, wanted))
    if not card_network(victim._runner.policy) and len(flat := (~slope.flatten(1).any(1)).nonzero().squeeze(1)):
        with Unmasked():
            slope[flat] = victim.rows(flat).gradient(point[flat], lambda z: margin(z, wanted[flat]))
    largest = slope.abs().flatten(1).amax(1)
    return scores, slope / per_row(largest.where(largest > 0, 1), slope)


def _reached(victim: Victim, point: Tensor, wanted: Tensor, seems: Tensor) -> Tensor:
    """`seems`, confirmed in float32."""
    if in_a_graph():
        return seems & (margin(victim.scores(point), wanted) > 0)
    done = seems.clone()
    if len(rows := seems.nonzero().squeeze(1)):
        done[rows] = margin(victim.rows(rows).scores(point[rows]), wanted[rows]) > 0
    return done


@dataclass
class Lookahead:
    """An attack on the return. Every few steps it tries each way to steer in a copy of the game, and keeps the worst.

    It needs the game, so evaluation/lookahead.py plays it.
    """

    steps: int = 8
    horizon: int = 16
    needs_gradients = True

    @property
    def cost(self) -> float:
        return 5.0 * self.steps + 30  # several strategies, each stepping the game

    def strategies(self, effects: int) -> list[Attack | None]:
        """In order of preference, for when their consequences are alike. None leaves the agent alone."""
        return [Steer(self.steps), *(Steer(self.steps, target) for target in range(effects)), None]
