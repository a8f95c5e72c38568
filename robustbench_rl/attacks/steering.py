"""An attack that aims at what an action does, since a flip between actions with one effect changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_rl.accel.cuda_graphs import in_a_graph
from robustbench_rl.accel.early_exit import EarlyExit
from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import acts_greedily
from robustbench_rl.attacks.base import BallSearch
from robustbench_rl.attacks.choosing import STEERABLE, Greedy, setting_towards
from robustbench_rl.attacks.victim import Victim, input_gradient, run_search_with_exits
from robustbench_rl.spaces.losses import margin
from robustbench_rl.threats.base import Ball, per_row
from robustbench_rl.threats.choices import Choice

_FIRST_STEP, _LAST_STEP = 1.5, 0.2  # in eps
_MOMENTUM = 0.5
_FLATTENING = {"round", "floor", "ceil", "trunc", "sign", "softmax", "sigmoid", "tanh", "hardtanh", "clamp", "clip"}


class _Ascent(NamedTuple):
    """Where each row's search stands. Its margin is the lead of the best wanted action over all others."""

    ball: Ball
    wanted: Tensor  # [B, A]
    point: Tensor
    velocity: Tensor
    best: Tensor
    best_margin: Tensor

    def keeping_the_best(self, point_margin: Tensor) -> "_Ascent":
        better = point_margin >= self.best_margin
        best = self.point.where(per_row(better, self.point), self.best)
        return self._replace(best=best, best_margin=point_margin.where(better, self.best_margin))

    def stepped(self, gradient: Tensor, share_of_eps: float) -> "_Ascent":
        velocity = gradient.add(self.velocity, alpha=_MOMENTUM)
        point = self.ball.steepest_step(self.point, velocity, share_of_eps * self.ball.radius)
        return self._replace(point=point, velocity=velocity)


@dataclass
class Steer(BallSearch):
    """Steepest steps with momentum (Dong et al., 2018) and a shrinking size.

    They lead towards the actions with the effect `target`, or without one, away from the clean action's effect.
    """

    steps: int = 20
    target: int | None = None
    deterministic = True
    spaces = ("discrete",)
    threats = STEERABLE

    def __post_init__(self) -> None:
        self.cost = self.steps

    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        if not isinstance(victim._threat, Choice):
            return super().perturb(victim, obs, eps, rng)
        if self.target is None:
            return Greedy().perturb(victim, obs, eps, rng)
        return setting_towards(victim, obs, self._wanted_actions(victim).float())

    def find(self, victim: Victim, ball: Ball, rng: Draws) -> Tensor:
        # Where the best score is the action, reaching the target is all that matters.
        stops_at_target = self.target is not None and acts_greedily(victim._runner.policy)
        # Noise wakes units that the clean observation leaves dead. It is always the same, so outcomes can be cached.
        uniform = torch.rand(ball.centre.shape[1:], generator=torch.Generator().manual_seed(victim._attack_seed))
        start = ball.sample(uniform.to(ball.centre.device))
        search, key = partial(self._search, stops_at_target), ("steer", stops_at_target)
        return run_search_with_exits(key, self.steps, search, victim, ball, start, self._wanted_actions(victim))

    def _wanted_actions(self, victim: Victim) -> Tensor:
        effects = victim.effects
        if self.target is None:
            return victim._space.goal(victim.action, effects)
        return (effects == self.target).expand(len(victim.clean_scores), -1)

    def _search(self, stops_at_target: bool, victim: Victim, ball: Ball, start: Tensor, wanted: Tensor) -> Tensor:
        obs, exits = ball.centre, EarlyExit(victim, ball.centre)
        ascent = _Ascent(
            ball, wanted, ball.project(start), torch.zeros_like(obs), obs, margin(victim.clean_scores, wanted)
        )
        if stops_at_target:
            ascent = exits.stop(ascent.best_margin > 0, obs, ascent)
        for share_of_eps in np.geomspace(_FIRST_STEP, _LAST_STEP, self.steps).tolist():
            if exits.all_stopped:
                break
            point = ascent.point
            point_margin, gradient = _margin_and_gradient(exits.victim, point, ascent.wanted)
            ascent = ascent.keeping_the_best(point_margin).stepped(gradient, share_of_eps)
            if stops_at_target:
                ascent = exits.stop(_confirmed(exits.victim, point, ascent.wanted, point_margin > 0), point, ascent)
        if not exits.all_stopped:
            ascent = ascent.keeping_the_best(margin(exits.victim.scores(ascent.point), ascent.wanted))
        return exits.finish(ascent.best)


def _margin_and_gradient(victim: Victim, point: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The margin and its gradient. Each row's gradient is scaled so that its largest entry is 1."""
    scores, gradient = victim.scores_and_gradient(point, partial(margin, wanted=wanted))
    if not card_network(victim._runner.policy):  # our own layers hide no gradient
        masked = (~gradient.flatten(1).any(1)).nonzero().squeeze(1)
        if len(masked):
            with BPDA():
                loss, shown = partial(margin, wanted=wanted[masked]), victim._threat.obs_range.as_shown(point[masked])
                gradient[masked] = input_gradient(victim.rows(masked)._exact_scores, loss, shown)
    largest = gradient.abs().flatten(1).amax(1)
    return margin(scores, wanted), gradient / per_row(largest.where(largest > 0, 1), gradient)


def _confirmed(victim: Victim, point: Tensor, wanted: Tensor, seems_reached: Tensor) -> Tensor:
    """The search may be in bfloat16, so a target counts as reached only if it is in float32 too."""
    if in_a_graph():
        return seems_reached & (margin(victim.scores(point), wanted) > 0)
    reached = seems_reached.clone()
    if len(rows := seems_reached.nonzero().squeeze(1)):
        reached[rows] = margin(victim.rows(rows).scores(point[rows]), wanted[rows]) > 0
    return reached


class BPDA(TorchFunctionMode):
    """Within it, rounding and saturating functions have the gradient of the identity (Athalye et al., 2018)."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        source = args[0] if args else None
        if getattr(func, "__name__", "") in _FLATTENING and isinstance(source, Tensor) and source.requires_grad:
            return result.detach() + (source - source.detach()).nan_to_num()
        return result
