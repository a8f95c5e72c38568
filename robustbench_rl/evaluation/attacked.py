"""One step under attack. The threat model is enforced here, whatever the attack returns."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.observations import to_whole_pixels
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.ascent import limits, per_row
from robustbench_rl.attacks.base import Attack, Victim
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.episodes import Decision, Moment


@dataclass
class Attacked:
    """A decider. Without an attack the agent plays clean."""

    runner: Runner
    env: EnvSpec
    attack: Attack | None
    certifier: Certifier | None
    whole_pixels: bool = False

    def __post_init__(self) -> None:
        self.repeatable = self.runner.policy.deterministic and (self.attack is None or self.attack.deterministic)

    def decide(self, obs: Tensor, state: State, moments: list[Moment]) -> tuple[list[Decision], State]:
        decisions, state, _, _ = self.in_full(obs, state, moments)
        return decisions, state

    def in_full(self, obs: Tensor, state: State, moments: list[Moment]) -> tuple[list[Decision], State, Tensor, Tensor]:
        """Also what the agent was shown, and what it would have done on the true observations."""

        def draws(purpose: str) -> Draws:
            return Draws.keyed([(seed, step, purpose) for seed, step, _ in moments], obs.device)

        sizes = [(math.floor(eps) if self.whole_pixels else eps) / 255 for _, _, eps in moments]
        eps = per_row(torch.tensor(sizes, device=obs.device), obs)
        scores, clean_action, next_state = self.runner.act(obs, state, draws("act"))
        seen, action, possible = obs, clean_action, torch.ones_like(scores, dtype=torch.bool)
        if self.certifier:
            possible = self.certifier.possible(obs, scores, eps)
        safe = possible.sum(1) == 1
        if self.attack and len(exposed := (~safe).nonzero().squeeze(1)):
            victim = Victim(scores, possible, self.runner, state, self.env, self.whole_pixels).rows(exposed)
            seen, rng = obs.clone(), draws("attack").rows(exposed.tolist())
            seen[exposed] = self._perturb(self.attack, victim, obs[exposed], eps[exposed], rng)
            # The same draws as on the clean frame, so that a flip is the attack's doing and not chance.
            _, action, next_state = self.runner.act(seen, state, draws("act"))
        regret = (scores.gather(1, clean_action[:, None]) - scores.gather(1, action[:, None])).squeeze(1)
        rows = zip(action.tolist(), (action != clean_action).tolist(), safe.tolist(), regret.tolist(), strict=True)
        decisions = [Decision(a, flip, False, self.repeatable or proved, lost) for a, flip, proved, lost in rows]
        return decisions, next_state, seen, clean_action

    def _perturb(self, attack: Attack, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        low, high = limits(obs, eps)  # before the attack, which might write to `obs`
        with torch.enable_grad():
            candidate = attack.perturb(victim, obs, eps, rng)
        victim._check_gradients()
        name = type(attack).__name__
        if not isinstance(candidate, Tensor) or candidate.shape != low.shape:
            raise UsageError(f"The attack {name} must return a tensor of the shape it was given, {tuple(low.shape)}.")
        if candidate.isnan().any():
            raise UsageError(f"The attack {name} returned NaN, so the run stopped and no episode in play was scored.")
        seen = candidate.detach().to(low).clamp(low, high)
        return to_whole_pixels(seen) if self.whole_pixels else seen
