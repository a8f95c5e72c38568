"""One perturbation for every step (Moosavi-Dezfooli et al., 2017). In play it needs no access to the agent."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.episode import EpisodeAttack, Simulator, Trajectory
from robustbench_rl.attacks.trials import least_scoring, offset_by
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.base import Norm, per_row
from robustbench_rl.threats.l2 import length

_GAMES = 16  # for each candidate
_LEARNING_SHARE = 0.5  # of the budget; the rest goes to choosing among the candidates
_FIRST_STEP, _LAST_STEP = 0.5, 0.02  # in eps
_MOMENTUM = 0.8


@dataclass
class Universal(EpisodeAttack):
    """Learns a candidate for each way to push the action, and keeps the one under which the agent earns least."""

    train_steps: int = 40_000
    deterministic = True
    cost = 1.0
    _needs_every_step = True

    def advance(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> list[Trajectory]:
        return simulator.step(trajectories, offset_by(simulator.learned["change"]))

    def train(self, simulator: Simulator) -> Iterator[Mapping[str, Tensor]]:
        directions = _directions(simulator)
        updates = max(int(_LEARNING_SHARE * self.train_steps) // (len(directions) * _GAMES), 1)
        changes = torch.stack([_learnt(direction, simulator, updates) for direction in directions])
        yield {"change": least_scoring(changes, simulator, int((1 - _LEARNING_SHARE) * self.train_steps))}


def _directions(simulator: Simulator) -> list[Tensor | None]:
    """None stands for away from the clean action."""
    effects = simulator.effects
    axes = torch.eye(len(effects))
    if not simulator._game.action_space.choices:
        return [*axes, *-axes]
    return [None, *(axes[effects.index(effect)] for effect in sorted(set(effects)))]


def _learnt(direction: Tensor | None, simulator: Simulator, updates: int) -> Tensor:
    """Each update takes one step in some games, which are played under the change as it stands."""
    change, velocity = torch.zeros(2, 1, *simulator._game.obs_shape)
    norm, live, games = _on_changes(simulator), list[Trajectory](), 0

    def update(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        nonlocal change, velocity
        ball, space = victim._threat.ball(obs, eps), victim._space
        if direction is None:
            loss = space.attack_loss(victim.clean_scores)
        else:
            loss = space.loss_towards(direction.to(obs).repeat(len(obs), 1), victim.effects)
        scores, gradient = victim.scores_and_gradient(shown := ball.project(obs + change.to(obs)), loss)
        can_move = ball.high.where(gradient > 0, ball.low) != obs
        needed = per_row(loss(scores) <= space.winning_margin, obs)
        velocity = (
            _MOMENTUM * velocity + (gradient * can_move * needed / length(gradient).clamp(min=1e-20)).sum(0).cpu()
        )
        radius = eps[:1].cpu()
        change = norm.ball(torch.zeros_like(change), radius).steepest_step(change, velocity, share * radius)
        return shown

    for share in np.geomspace(_FIRST_STEP, _LAST_STEP, updates).tolist():  # noqa: B007  (`update` reads it)
        if len(live := [each for each in live if not each.ended]) <= _GAMES // 2:
            live, games = simulator.start(range(games, games + _GAMES)), games + _GAMES
        live = simulator.step(live, update)
    return change[0]


def _on_changes(simulator: Simulator) -> Norm:
    """The threat, for a change by itself. That may cross the whole of the valid range, in either direction."""
    norm = copy.copy(simulator._threat)
    assert isinstance(norm, Norm)
    widths = np.maximum(np.subtract(norm.obs_range.high, norm.obs_range.low), 0).reshape(-1)
    norm.obs_range = replace(norm.obs_range, low=tuple((-widths).tolist()), high=tuple(widths.tolist()))
    return norm
