"""Attacks on one step under threats that offer settings. They try each one, and need no gradients."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import BuiltInAttack
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.spaces.base import Loss
from robustbench_rl.threats.actions import ActionChange
from robustbench_rl.threats.base import Norm
from robustbench_rl.threats.choices import ObservationChoice

STEP_CHOICES = (ObservationChoice, ActionChange)
STEERABLE = (Norm, *STEP_CHOICES)  # the threats under which an attack can push the action where it wants it


@dataclass
class Greedy(BuiltInAttack):
    """Goes for the action with the lowest clean score, or in a box for the farthest one."""

    deterministic = True
    needs_gradients = False
    cost = 5.0
    threats = STEP_CHOICES

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        space, clean = victim._space, victim.clean_scores
        if isinstance(victim._threat, ActionChange):
            return space.setting_towards(-clean)
        return _best_setting(victim, obs, partial(space.harm, clean_scores=clean, by_score=True))


def setting_towards(victim: Victim, obs: Tensor, direction: Tensor) -> Tensor:
    """The setting that moves the action farthest in `direction` [B, A]."""
    if isinstance(victim._threat, ActionChange):
        return victim._space.setting_towards(direction)
    return _best_setting(victim, obs, victim._space.loss_towards(direction, victim.effects))


def _best_setting(victim: Victim, obs: Tensor, loss: Loss) -> Tensor:
    """For each row, the first that gives the highest loss, beginning with the one that changes nothing."""
    threat = victim._threat
    assert isinstance(threat, ObservationChoice)
    listed = obs.new_tensor([(0.0,) * threat.size, *threat.settings(threat.radius(victim._steps[0].eps))])
    tried = (victim._scores_under(obs, setting.repeat(len(obs), 1)) for setting in listed[1:])
    return listed[torch.stack([loss(victim.clean_scores), *map(loss, tried)]).argmax(0)]
