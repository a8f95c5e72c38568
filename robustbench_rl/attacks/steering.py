"""Attacks that aim at what an action does, since a flip between actions with one effect changes nothing."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import acts_greedily
from robustbench_rl.attacks.ascent import limits, per_row
from robustbench_rl.attacks.base import Attack, Victim
from robustbench_rl.attacks.losses import margin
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
        lead = margin(victim.clean_scores, wanted)
        rows = ((lead <= 0) | (not settles)).nonzero().squeeze(1)
        answer, (low, high) = obs.clone(), limits(obs[rows], eps[rows])
        # Noise wakes units that the clean observation leaves dead. It is always the same, so outcomes can be cached.
        noise = torch.rand(obs.shape[1:], generator=torch.Generator().manual_seed(0)).to(obs.device)
        point = (obs[rows] + eps[rows] * (2 * noise - 1)).clamp_(low, high)
        direction = torch.zeros_like(point)
        for size in [*np.geomspace(_FIRST_STEP, _LAST_STEP, self.steps).tolist(), None]:
            if not len(rows):
                break
            part = victim.rows(rows)
            scores, slope = (part.scores(point), None) if size is None else _slope(part, point, wanted[rows])
            value = margin(scores, wanted[rows])
            better = value >= lead[rows]
            answer[rows[better]], lead[rows[better]] = point[better], value[better]
            if slope is None or size is None:
                break
            direction = slope.add_(direction, alpha=_MOMENTUM)
            ahead = torch.addcmul(point, direction.sign(), size * eps[rows]).clamp_(low, high)
            if settles and (done := _reached(part, point, wanted[rows], value > 0)).any():
                answer[rows[done]] = point[done]
                rows, ahead, direction, low, high = (each[~done] for each in (rows, ahead, direction, low, high))
            point = ahead
        return answer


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
