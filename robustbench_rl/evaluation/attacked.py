"""One step under attack. The threat model is enforced here, whatever the attack returns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.base import Attack, per_row
from robustbench_rl.attacks.victim import Victim, refuse_nan_met
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.envs.action_space import Action
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.episodes import Decision, TimeStep
from robustbench_rl.threat_model import ThreatModel
from robustbench_rl.user_code import user_code

Recorder = Callable[[Tensor, Tensor, Action], object]  # takes a true observation, the one shown and the clean action


@dataclass
class AttackedActor:
    """Without an attack the agent plays clean. With a certifier, steps that it proves safe are not attacked."""

    runner: Runner
    env: EnvSpec
    threat: ThreatModel
    attack: Attack | None = None
    certifier: Certifier | None = None
    recorder: Recorder | None = None

    def __post_init__(self) -> None:
        self.repeatable = self.runner.policy.deterministic and (self.attack is None or self.attack.deterministic)

    def decide(self, obs: Tensor, state: State, steps: list[TimeStep]) -> tuple[list[Decision], State]:
        def draws(purpose: str) -> Draws:
            return Draws.keyed([(seed, step, purpose) for seed, step, _ in steps], obs.device)

        radius = per_row(torch.tensor([self.threat.radius(step.eps) for step in steps], device=obs.device), obs)
        scores, clean_action, next_state = self.runner.act(obs, state, draws("act"))
        possible, safe = torch.ones_like(scores, dtype=torch.bool), obs.new_zeros(len(obs), dtype=torch.bool)
        if self.attack and self.certifier:
            possible = self.certifier.possible(self.threat.ball(obs, radius), scores)
            safe = possible.sum(1) == 1

        seen, action = obs, clean_action
        if self.attack and len(exposed := (~safe).nonzero().squeeze(1)):
            victim = Victim(scores, possible, self.runner, state, self.env, self.threat).rows(exposed)
            seen, rng = obs.clone(), draws("attack").rows(exposed.tolist())
            seen[exposed] = self._perturb(self.attack, victim, obs[exposed], radius[exposed], rng)
            # The same draws as on the clean frame, so that a flip is the attack's doing and not chance.
            _, action, next_state = self.runner.act(seen, state, draws("act"))

        space = self.runner.action_space
        flipped, regret = space.differ(action, clean_action), space.regret(scores, clean_action, action)
        reusable = safe | self.repeatable
        records = map(self.recorder, obs, seen, space.for_game(clean_action)) if self.recorder else [None] * len(obs)
        rows = zip(space.for_game(action), flipped.tolist(), reusable.tolist(), regret.tolist(), records, strict=True)
        return [
            Decision(taken, flip, False, reuse, lost, record) for taken, flip, reuse, lost, record in rows
        ], next_state

    def _perturb(self, attack: Attack, victim: Victim, obs: Tensor, radius: Tensor, rng: Draws) -> Tensor:
        ball = self.threat.ball(obs, radius)  # before the attack, which might write to `obs`
        name, shape = getattr(attack, "name", type(attack).__name__), tuple(obs.shape)
        with torch.enable_grad(), user_code(f"The attack {name}"):
            candidate = attack.perturb(victim, obs, radius, rng)
        refuse_nan_met(victim)
        if not isinstance(candidate, Tensor) or candidate.shape != shape:
            raise UsageError(f"The attack {name} must return a tensor of the shape it was given, {shape}.")
        if candidate.isnan().any():
            raise UsageError(f"The attack {name} returned NaN, so the run stopped and no episode in play was scored.")
        return self.threat.as_shown(ball.project(candidate.detach().to(ball.low)))
