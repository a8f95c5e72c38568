"""When to strike, and how hard, where steps or length are rationed (after Lin et al., 2017)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy
from robustbench_rl.attacks.base import BuiltInAttack
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.spaces.base import ActionSpace
from robustbench_rl.spaces.losses import margin
from robustbench_rl.threats.base import Ball, Threat, per_row
from robustbench_rl.threats.l2 import length
from robustbench_rl.threats.ledger import TimeStep

_TURNS, _HALVINGS = 2, 9  # in the search for the shortest change
_CLEARANCE = 1.002  # a factor on its length, so that rounding cannot undo it
_FEWEST_STEPS_LEFT = 0.1  # of a typical episode; one may last longer


def timed(
    attack: BuiltInAttack, victim: Victim, obs: Tensor, radius: Tensor, rng: Draws, steps: Sequence[TimeStep]
) -> tuple[Tensor, Tensor]:
    """The attack's choice at the steps that are worth a strike, and what each step is worth.

    A step is worth one if its stake is among the largest so far: as large a share of them as can still be afforded.
    """
    threat, space, idle = victim._threat, victim._space, victim._threat.idle(obs)
    shares = obs.new_tensor([threat.share_of_steps(step.eps) for step in steps])
    steps_left = obs.new_tensor([_steps_left(threat, step) for step in steps])
    spreads = threat.limits_length and not (attack.aims and has_boundaries(victim._runner.policy, space))
    own_radius = radius / per_row((shares * steps_left).clamp(min=1).sqrt(), radius) if spreads else radius
    choice = threat.ball(obs, own_radius).project(attack.perturb(victim, obs, own_radius, rng))
    if not attack.aims:
        return choice.where(per_row(rng.uniform(1)[:, 0] < shares, choice), idle), torch.zeros_like(shares)

    choice = least_needed(victim, obs, radius, choice)
    stakes = _stakes(victim, obs, choice)
    affordable = shares.maximum(1 / steps_left) * obs.new_tensor([threat.strikes_left(step) for step in steps])
    if threat.limits_length and not spreads:
        cost = length(choice - obs).flatten().square().clamp(min=1e-20)
        stakes, affordable = stakes / cost, affordable.minimum(radius.flatten().square() / cost / steps_left)
    pairs = zip(stakes.tolist(), (step.ledger.stakes for step in steps), strict=True)
    matched = obs.new_tensor([sum(each >= stake for each in earlier) / (len(earlier) + 1) for stake, earlier in pairs])
    return choice.where(per_row(matched <= affordable, choice), idle), stakes


def _steps_left(threat: Threat, step: TimeStep) -> float:
    return max(threat.typical_steps - step.step, _FEWEST_STEPS_LEFT * threat.typical_steps, 1)


def has_boundaries(policy: Policy, space: ActionSpace) -> bool:
    """Whether a change either turns the action or does nothing. With box actions or chance, any does a little."""
    return bool(space.choices and policy.deterministic)


def _stakes(victim: Victim, obs: Tensor, choice: Tensor) -> Tensor:
    space, clean = victim._space, victim.clean_scores
    scores = victim._scores_under(obs, choice)
    if scores is clean or not space.choices or victim._runner.policy.deterministic:
        return space.regret(clean, victim.action, victim._threat.taken(space.greedy(scores), choice, victim._steps))
    regrets = (clean.amax(1, keepdim=True) - clean).nan_to_num(posinf=0)
    return ((scores.softmax(1) - clean.softmax(1)) * regrets).sum(1)


def least_needed(victim: Victim, obs: Tensor, radius: Tensor, choice: Tensor) -> Tensor:
    """A choice that leads to an action of the same effect, and uses as little of the ration as we can find."""
    if not has_boundaries(victim._runner.policy, victim._space):
        return choice
    threat, effects = victim._threat, victim.effects
    caused = effects[threat.taken(victim._scores_under(obs, choice).argmax(1), choice, victim._steps)]
    turned = caused != effects[victim.action]
    choice = choice.where(per_row(turned, choice), threat.idle(obs))
    if threat.limits_length and len(rows := turned.nonzero().squeeze(1)):
        wanted = effects == caused[rows, None]
        choice[rows] = _shortest(victim.rows(rows), threat.ball(obs[rows], radius[rows]), choice[rows], wanted)
    return choice


@torch.no_grad()
def _shortest(victim: Victim, ball: Ball, point: Tensor, wanted: Tensor) -> Tensor:
    """Bisects towards the observation, and then turns to the normal of the boundary that it has met."""
    centre, lead = ball.centre, partial(margin, wanted=wanted)

    def along(change: Tensor, share: Tensor | float) -> Tensor:
        return (centre + share * change).clamp(ball.low, ball.high)

    def works(point: Tensor) -> Tensor:
        return per_row(lead(victim._scores_under(centre, point)) > 0, point)

    change = point - centre
    for turn in range(_TURNS + 1):
        least, enough = torch.zeros_like(ball.radius), torch.ones_like(ball.radius)
        for _ in range(_HALVINGS):
            middle = (least + enough) / 2
            worked = works(along(change, middle))
            least, enough = least.where(worked, middle), middle.where(worked, enough)
        change = enough * change
        if turn < _TURNS:
            gradient = victim.gradient(found := along(change, 1), lead)
            gradient = gradient * (gradient.sign() * (ball.high.where(gradient > 0, ball.low) - centre) > 0)
            normal = gradient * (length(found - centre) / length(gradient).clamp(min=1e-20))
            change = normal.where(works(along(normal, 1)), change)
    cleared = ball.project(along(change, _CLEARANCE))
    return cleared.where(works(cleared), point)
