"""One turn of play: true observation, threat, policy, threat, game. The threat is enforced here, on every attack."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustbench_rl.accel.batch_sizes import Places
from robustbench_rl.accel.early_exit import Backoff
from robustbench_rl.agents.draws import Draws, Key
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.base import Attack, BuiltInAttack
from robustbench_rl.attacks.timing import least_needed, timed
from robustbench_rl.attacks.victim import Victim, raise_if_nan_was_seen
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.errors import UsageError
from robustbench_rl.play.episodes import Decision
from robustbench_rl.spaces.base import Action
from robustbench_rl.threats.base import Searchable, Threat, per_row
from robustbench_rl.threats.choices import Choice
from robustbench_rl.threats.ledger import Ledger, TimeStep
from robustbench_rl.user_code.imports import user_code

Recorder = Callable[[Tensor, Tensor, Action], object]  # takes a true observation, the one shown and the clean action


_STAKES_KEPT = 500


class Turn(NamedTuple):
    """What happened between each game's observation and its next step."""

    shown: Tensor  # to the agent
    chosen: Tensor  # by the agent
    action: Tensor  # for the game
    spared: Tensor  # [B]: whether the attack was left out, since bounds prove that it can change nothing
    clipped: Tensor  # [B]: whether a user's attack went beyond eps, and was brought back
    ledgers: list[Ledger] | None  # after this turn, where the threat keeps them

    @classmethod
    def clean(cls, obs: Tensor, action: Tensor) -> "Turn":
        no_row = obs.new_zeros(len(obs), dtype=torch.bool)
        return cls(obs, action, action, no_row, no_row, None)


class _Strike(NamedTuple):
    choice: Tensor  # within the threat
    clipped: Tensor
    stakes: Tensor  # [B]: what the attack thought the step worth, or NaN


@dataclass
class Attacker:
    """Stands between an agent and its games. Without an attack or a disturbance, the agent plays clean."""

    runner: Runner
    env: EnvSpec
    threat: Threat
    attack: Attack | None = None
    certifier: Certifier | None = None  # steps that it proves safe are not attacked
    attack_seed: int = 0
    attacked_rows: int | None = None  # if given, the rows after so many are not touched
    is_planned: bool = (
        False  # whether a planner chooses when to strike, so that the attack need not wait for a good step
    )
    _bounds_backoff: Backoff = field(default_factory=Backoff, kw_only=True)

    def __post_init__(self) -> None:
        self.is_rationed = self.threat.is_rationed(self.runner.action_space.name)
        self.keeps_ledgers = self.is_rationed or self.threat.keeps_ledger

    def take_turn(
        self,
        obs: Tensor,
        state: State,
        steps: Sequence[TimeStep],
        act: Callable[[Tensor], Tensor],
        scores: Tensor | None = None,
    ) -> Turn:
        """`act` gives the agent's actions for what it is shown. `scores` are the clean ones, if they are known."""
        threat, shown, strike = self.threat, obs, None
        spared = clipped = obs.new_zeros(len(obs), dtype=torch.bool)
        if self.attack and isinstance(threat, Searchable):
            scores = self.runner.scores(obs, state, self.places(steps)) if scores is None else scores
            strike, spared = self._attacked(self.attack, threat, obs, state, steps, scores)
            shown, clipped = threat.shown(obs, strike.choice, steps), strike.clipped
        if threat.disturbs:
            shown, chosen, action = self._disturbed(shown, steps, act)
        else:
            action = chosen = act(shown)
        if strike and isinstance(threat, Searchable):
            action = threat.taken(action, strike.choice, steps)
        turn = Turn(shown, chosen, action, spared, clipped, None)
        return turn._replace(ledgers=self._ledgers(obs, steps, turn, strike)) if self.keeps_ledgers else turn

    def _has_strikes_left(self, obs: Tensor, steps: Sequence[TimeStep]) -> Tensor:
        return torch.tensor([self.threat.strikes_left(step) > 0 for step in steps], device=obs.device)

    def _attacked(
        self, attack: Attack, threat: Searchable, obs: Tensor, state: State, steps: Sequence[TimeStep], scores: Tensor
    ) -> tuple[_Strike, Tensor]:
        """The attack's choice, and the rows that bounds have spared."""
        ours, radii = isinstance(attack, BuiltInAttack), np.array(list(map(threat.radius_at, steps)), np.float32)
        radius = per_row(torch.from_numpy(radii).to(obs.device), obs)
        possible, spared = torch.ones_like(scores, dtype=torch.bool), obs.new_zeros(len(obs), dtype=torch.bool)
        if self.certifier and (self._bounds_backoff.is_due() or not ours):
            possible = self.certifier.possible(threat.ball(obs, radius), scores)
            spared = possible.sum(1) == 1
            self._bounds_backoff.record(paid=not possible.all())
        known = self.runner, state, self.env, threat, self.attack_seed, self.places(steps)
        victim = Victim(scores, possible, *known, steps if isinstance(threat, Choice) else ())
        purpose = f"attack {self.attack_seed}" if self.attack_seed else "attack"
        rng = Draws(lambda row: (steps[row].seed, steps[row].step, purpose), range(len(steps)), obs.device)
        asked = ~spared
        if self.is_rationed:
            radius = radius * per_row(self._has_strikes_left(obs, steps), obs)
            asked = asked & (radius.flatten() > 0) if ours else asked  # another attack may count on every row
        rows = asked[: self.attacked_rows].nonzero().squeeze(1)
        if len(rows) == len(obs) and ours:  # which writes to nothing that it is given
            return self._strike(attack, victim, obs, radius, rng, steps), spared
        idle, no_stakes = threat.idle(obs), obs.new_full((len(obs),), torch.nan)
        strike = _Strike(idle.clone() if len(rows) else idle, torch.zeros_like(spared), no_stakes)
        if listed := rows.tolist():
            some = victim.rows(rows), obs[rows], radius[rows], rng.rows(listed), [steps[row] for row in listed]
            for whole, part in zip(strike, self._strike(attack, *some), strict=True):
                whole[rows] = part
        return strike, spared

    def places(self, steps: Sequence[TimeStep]) -> Places:
        return [step.seed for step in steps] if self.runner.by_place else None

    def _strike(
        self, attack: Attack, victim: Victim, obs: Tensor, radius: Tensor, rng: Draws, steps: Sequence[TimeStep]
    ) -> _Strike:
        ours, who = isinstance(attack, BuiltInAttack), f"The attack {getattr(attack, 'name', type(attack).__name__)}"
        ball = victim._threat.ball(obs if ours else obs.clone(), radius)  # a user's attack might write to `obs`
        stakes = obs.new_full((len(obs),), torch.nan)
        with torch.enable_grad(), user_code(who):
            if isinstance(attack, BuiltInAttack) and self.is_rationed and not self.is_planned:
                answer, stakes = timed(attack, victim, obs, radius, rng, steps)
            else:
                answer = attack.perturb(victim, obs, radius if ours else radius.clone(), rng)
                answer = (
                    least_needed(victim, obs, radius, ball.project(answer)) if ours and self.is_rationed else answer
                )
        raise_if_nan_was_seen(victim)
        answer = _checked(answer, ball.centre, who)
        beyond = obs.new_zeros(len(obs), dtype=torch.bool) if ours else ball.is_beyond_radius(answer)
        choice = ball.project(answer)
        return _Strike(
            choice.where(per_row(radius > 0, choice), ball.centre) if self.is_rationed else choice, beyond, stakes
        )

    def _disturbed(
        self, obs: Tensor, steps: Sequence[TimeStep], act: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What the agent is shown, what it chooses and what the game gets, under a threat that acts by itself."""
        threat, space, who = self.threat, self.runner.action_space, f"The threat {type(self.threat).__name__}"
        eps, rng = obs.new_tensor([step.eps for step in steps]), draws_for(steps, "threat", obs.device)
        touched = obs.new_zeros(len(obs), dtype=torch.bool)
        touched[: self.attacked_rows] = True
        if self.is_rationed:
            touched &= self._has_strikes_left(obs, steps)
            touched &= self.is_planned or rng.uniform(1)[:, 0] < threat.step_share
        shown = disturbed(threat, obs, eps, rng).where(per_row(touched, obs), obs)
        chosen = act(shown)
        with user_code(who):
            action = space.checked(threat.action(chosen.clone(), per_row(eps, chosen), rng, space), len(obs), who)
        return shown, chosen, action.where(per_row(touched, action), chosen)

    def _ledgers(self, obs: Tensor, steps: Sequence[TimeStep], turn: Turn, strike: _Strike | None) -> list[Ledger]:
        touched = (turn.shown != obs).flatten(1).any(1) | (turn.action != turn.chosen).reshape(len(obs), -1).any(1)
        stakes, ledgers = strike.stakes.tolist() if strike else repeat(math.nan), []
        for step, was_touched, stake in zip(steps, touched.tolist(), stakes, strict=False):
            ledger = step.ledger._replace(touched=step.ledger.touched + 1) if was_touched else step.ledger
            ledgers.append(
                ledger if math.isnan(stake) else ledger._replace(stakes=(*ledger.stakes[-_STAKES_KEPT:], stake))
            )
        if not isinstance(threat := self.threat, Searchable):
            return ledgers
        return threat.noted(ledgers, obs, strike.choice if strike else threat.idle(obs), steps)


def disturbed(threat: Threat, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
    """The observations under a threat that acts by itself, within their valid range. `eps` is [B]."""
    who = f"The threat {type(threat).__name__}"
    with user_code(who):
        answer = threat.observation(obs.clone(), per_row(eps.clone(), obs), rng)
    return threat.obs_range.as_shown(_checked(answer, obs, who).clamp(*threat.obs_range.limits(obs, math.inf)))


def _checked(answer: object, obs: Tensor, who: str) -> Tensor:
    if not isinstance(answer, Tensor) or answer.shape != obs.shape:
        raise UsageError(f"{who} must return a tensor of the shape it was given, {tuple(obs.shape)}.")
    if answer.isnan().any():
        raise UsageError(f"{who} returned NaN, so the run stopped and no episode in play was scored.")
    return answer.detach().to(obs)


def draws_for(steps: Sequence[TimeStep], purpose: str, device: torch.device) -> Draws:
    def key_of(row: int) -> Key:
        step = steps[row]
        return step.seed if step.other_draws is None else step.other_draws, step.step, purpose

    return Draws(key_of, range(len(steps)), device)


@dataclass
class AttackedActor(Attacker):
    """Plays episodes for a score. The runner's policy acts, and each action is compared with the clean one."""

    recorder: Recorder | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        attack_draws = self.attack and not self.attack.deterministic
        varies = attack_draws or self.threat.varies_between_steps(self.runner.action_space.name)
        self.repeatable = self.runner.policy.deterministic and not varies and not self.runner.by_place

    def decide(self, obs: Tensor, state: State, steps: list[TimeStep]) -> tuple[list[Decision], State]:
        places = self.places(steps)
        scores, clean_action, next_state = self.runner.act(obs, state, draws_for(steps, "act", obs.device), places)

        def act(shown: Tensor) -> Tensor:
            """The agent draws as it did on the clean frame, so that a flip is the attack's doing and not chance."""
            nonlocal next_state
            if shown is obs:
                return clean_action
            _, action, next_state = self.runner.act(shown, state, draws_for(steps, "act", obs.device), places)
            return action

        turn, space = self.take_turn(obs, state, steps, act, scores), self.runner.action_space
        flipped, regret = space.differ(turn.action, clean_action), space.regret(scores, clean_action, turn.action)
        records = (
            map(self.recorder, obs, turn.shown, space.for_game(clean_action)) if self.recorder else [None] * len(obs)
        )
        flips, reusable, regrets, clipped = (
            each.tolist() for each in (flipped, turn.spared | self.repeatable, regret, turn.clipped)
        )
        ledgers = turn.ledgers or repeat(None)
        columns = zip(space.for_game(turn.action), flips, repeat(False), reusable, regrets, records, clipped, ledgers)
        return list(map(Decision._make, columns)), next_state
