"""One step under attack. The threat model is enforced here, whatever the attack returns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.base import Attack, BuiltInAttack, per_row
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
    attack_seed: int = 0

    def __post_init__(self) -> None:
        self.repeatable = self.runner.policy.deterministic and (self.attack is None or self.attack.deterministic)

    def decide(self, obs: Tensor, state: State, steps: list[TimeStep]) -> tuple[list[Decision], State]:
        def agents_draws() -> Draws:
            seeds = [step.seed if step.other_draws is None else step.other_draws for step in steps]
            return Draws.keyed([(seed, step.step, "act") for seed, step in zip(seeds, steps, strict=True)], obs.device)

        radius = per_row(torch.tensor([self.threat.radius(step.eps) for step in steps], device=obs.device), obs)
        scores, clean_action, next_state = self.runner.act(obs, state, agents_draws())
        possible, safe = torch.ones_like(scores, dtype=torch.bool), obs.new_zeros(len(obs), dtype=torch.bool)
        if self.attack and self.certifier:
            possible = self.certifier.possible(self.threat.ball(obs, radius), scores)
            safe = possible.sum(1) == 1

        seen, action, clipped = obs, clean_action, torch.zeros_like(safe)
        if self.attack and len(exposed := (~safe).nonzero().squeeze(1)):
            victim = Victim(scores, possible, self.runner, state, self.env, self.threat, self.attack_seed).rows(exposed)
            purpose = f"attack {self.attack_seed}" if self.attack_seed else "attack"
            seen, rng = obs.clone(), Draws.keyed([(step.seed, step.step, purpose) for step in steps], obs.device)
            seen[exposed], clipped[exposed] = self._perturb(
                self.attack, victim, obs[exposed], radius[exposed], rng.rows(exposed.tolist())
            )
            # The same draws as on the clean frame, so that a flip is the attack's doing and not chance.
            _, action, next_state = self.runner.act(seen, state, agents_draws())

        space = self.runner.action_space
        flipped, regret = space.differ(action, clean_action), space.regret(scores, clean_action, action)
        reusable = safe | self.repeatable
        records = map(self.recorder, obs, seen, space.for_game(clean_action)) if self.recorder else [None] * len(obs)
        rows = zip(space.for_game(action), flipped.tolist(), reusable.tolist(), regret.tolist(), records, strict=True)
        return [
            Decision(taken, flip, False, reuse, lost, record, beyond)
            for (taken, flip, reuse, lost, record), beyond in zip(rows, clipped.tolist(), strict=True)
        ], next_state

    def _perturb(
        self, attack: Attack, victim: Victim, obs: Tensor, radius: Tensor, rng: Draws
    ) -> tuple[Tensor, Tensor]:
        """What the agent is shown, and for each row whether the attack's answer lay beyond eps."""
        ours = isinstance(attack, BuiltInAttack)
        ball = self.threat.ball(obs if ours else obs.clone(), radius)  # a user's attack might write to `obs`
        name, shape = getattr(attack, "name", type(attack).__name__), tuple(obs.shape)
        with torch.enable_grad(), user_code(f"The attack {name}"):
            candidate = attack.perturb(victim, obs, radius if ours else radius.clone(), rng)
        refuse_nan_met(victim)
        if not isinstance(candidate, Tensor) or candidate.shape != shape:
            raise UsageError(f"The attack {name} must return a tensor of the shape it was given, {shape}.")
        if candidate.isnan().any():
            raise UsageError(f"The attack {name} returned NaN, so the run stopped and no episode in play was scored.")
        candidate = candidate.detach().to(ball.low)
        beyond = obs.new_zeros(len(obs), dtype=torch.bool) if ours else ball.is_beyond_radius(candidate)
        return self.threat.as_shown(ball.project(candidate)), beyond
