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
from robustbench_rl.attacks.base import Attack, BuiltInAttack, per_row
from robustbench_rl.attacks.victim import Victim, raise_if_nan_was_seen
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.errors import UsageError
from robustbench_rl.play.episodes import Decision, TimeStep
from robustbench_rl.spaces.base import Action
from robustbench_rl.threats.base import Norm, Threat
from robustbench_rl.user_code.imports import user_code

Recorder = Callable[[Tensor, Tensor, Action], object]  # takes a true observation, the one shown and the clean action


class Turn(NamedTuple):
    """What happened between each game's observation and its next step."""

    shown: Tensor  # to the agent
    action: Tensor  # for the game
    spared: Tensor  # [B]: whether the attack was left out, since bounds prove that it can change nothing
    clipped: Tensor  # [B]: whether a user's attack went beyond eps, and was brought back


@dataclass
class Attacker:
    """Stands between an agent and its games. Without an attack or a disturbance, the agent plays clean."""

    runner: Runner
    env: EnvSpec
    threat: Threat
    attack: Attack | None = None
    certifier: Certifier | None = None  # steps that it proves safe are not attacked
    attack_seed: int = 0
    attacked_rows: int | None = None  # if given, the rows after so many are not attacked
    _bounds_backoff: Backoff = field(default_factory=Backoff, kw_only=True)

    def take_turn(
        self,
        obs: Tensor,
        state: State,
        steps: Sequence[TimeStep],
        act: Callable[[Tensor], Tensor],
        scores: Tensor | None = None,
    ) -> Turn:
        """`act` gives the agent's actions for what it is shown. `scores` are the clean ones, if they are known."""
        shown, spared, clipped = obs, *obs.new_zeros(2, len(obs), dtype=torch.bool)
        if self.attack and isinstance(self.threat, Norm):
            scores = self.runner.scores(obs, state, self.places(steps)) if scores is None else scores
            shown, spared, clipped = self._attacked(self.attack, self.threat, obs, state, steps, scores)
        shown, action = self._disturbed(shown, steps, act) if self.threat.disturbs else (shown, act(shown))
        return Turn(shown, action, spared, clipped)

    def _attacked(
        self, attack: Attack, norm: Norm, obs: Tensor, state: State, steps: Sequence[TimeStep], scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        radii = {eps: norm.obs_range.radius(eps) for eps in {step.eps for step in steps}}
        radius = per_row(
            torch.from_numpy(np.array([radii[step.eps] for step in steps], np.float32)).to(obs.device), obs
        )
        possible, spared = torch.ones_like(scores, dtype=torch.bool), obs.new_zeros(len(obs), dtype=torch.bool)
        if self.certifier and (self._bounds_backoff.is_due() or not isinstance(attack, BuiltInAttack)):
            possible = self.certifier.possible(norm.ball(obs, radius), scores)
            spared = possible.sum(1) == 1
            self._bounds_backoff.record(paid=not possible.all())
        victim = Victim(scores, possible, self.runner, state, self.env, norm, self.attack_seed, self.places(steps))
        purpose = f"attack {self.attack_seed}" if self.attack_seed else "attack"
        rng = Draws(lambda row: (steps[row].seed, steps[row].step, purpose), range(len(steps)), obs.device)
        rows = (~spared[: self.attacked_rows]).nonzero().squeeze(1)
        if len(rows) == len(obs) and isinstance(attack, BuiltInAttack):  # which writes to nothing that it is given
            shown, clipped = self._perturb(attack, victim, obs, radius, rng)
            return shown, spared, clipped
        shown, clipped = obs.clone() if len(rows) else obs, torch.zeros_like(spared)
        if len(rows):
            victim, rng = victim.rows(rows), rng.rows(rows.tolist())
            shown[rows], clipped[rows] = self._perturb(attack, victim, obs[rows], radius[rows], rng)
        return shown, spared, clipped

    def places(self, steps: Sequence[TimeStep]) -> Places:
        return [step.seed for step in steps] if self.runner.by_place else None

    def _perturb(
        self, attack: Attack, victim: Victim, obs: Tensor, radius: Tensor, rng: Draws
    ) -> tuple[Tensor, Tensor]:
        """What the agent is shown, and for each row whether the attack's answer lay beyond eps."""
        ours, who = isinstance(attack, BuiltInAttack), f"The attack {getattr(attack, 'name', type(attack).__name__)}"
        ball = victim._threat.ball(obs if ours else obs.clone(), radius)  # a user's attack might write to `obs`
        with torch.enable_grad(), user_code(who):
            answer = attack.perturb(victim, obs, radius if ours else radius.clone(), rng)
        raise_if_nan_was_seen(victim)
        answer = _checked(answer, ball.centre, who)
        beyond = obs.new_zeros(len(obs), dtype=torch.bool) if ours else ball.is_beyond_radius(answer)
        return self.threat.obs_range.as_shown(ball.project(answer)), beyond

    def _disturbed(
        self, obs: Tensor, steps: Sequence[TimeStep], act: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """What the agent is shown and what the game gets, under a threat that acts by itself."""
        threat, space, who = self.threat, self.runner.action_space, f"The threat {type(self.threat).__name__}"
        eps, rng = obs.new_tensor([step.eps for step in steps]), draws_for(steps, "threat", obs.device)
        with user_code(who):
            answer = threat.observation(obs.clone(), per_row(eps.clone(), obs), rng)
        shown = threat.obs_range.as_shown(_checked(answer, obs, who).clamp(*threat.obs_range.limits(obs, math.inf)))
        chosen = act(shown)
        with user_code(who):
            return shown, space.checked(threat.action(chosen.clone(), per_row(eps, chosen), rng, space), len(obs), who)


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
        draws = self.threat.disturbs or (self.attack and not self.attack.deterministic)
        self.repeatable = self.runner.policy.deterministic and not draws and not self.runner.by_place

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
        columns = zip(space.for_game(turn.action), flips, repeat(False), reusable, regrets, records, clipped)
        return list(map(Decision._make, columns)), next_state
