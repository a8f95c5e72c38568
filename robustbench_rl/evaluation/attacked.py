"""One step under attack. The threat model is enforced here, whatever the attack returns."""

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.ascent import limits
from robustbench_rl.attacks.base import Attack, Victim
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.rollout import Decision


class Attacked:
    """A decider. `eps` is on the [0, 1] scale, and without an attack the agent plays clean."""

    def __init__(self, runner: Runner, attack: Attack | None, eps: float, certifier: Certifier | None) -> None:
        self.runner, self._attack, self._eps, self._certifier = runner, attack, eps, certifier
        self.repeatable = runner.policy.deterministic and (attack is None or attack.deterministic)

    def decide(self, obs: Tensor, state: State, moments: list[tuple[int, int]]) -> tuple[list[Decision], State]:
        def draws(purpose: str) -> Draws:
            return Draws.keyed([(*moment, purpose) for moment in moments], obs.device)

        scores, clean_action, next_state = self.runner.act(obs, state, draws("act"))
        action, possible = clean_action, torch.ones_like(scores, dtype=torch.bool)
        if self._certifier:
            possible = self._certifier.possible(obs, scores, self._eps)
        safe = possible.sum(1) == 1
        if self._attack and len(exposed := (~safe).nonzero().squeeze(1)):
            victim = Victim(scores, possible, self.runner, state).rows(exposed)
            seen = obs.clone()
            seen[exposed] = self._perturb(self._attack, victim, obs[exposed], draws("attack").rows(exposed.tolist()))
            # The same draws as on the clean frame, so that a flip is the attack's doing and not chance.
            _, action, next_state = self.runner.act(seen, state, draws("act"))
        rows = zip(action.tolist(), (action != clean_action).tolist(), safe.tolist(), strict=True)
        return [Decision(a, flip, reusable=self.repeatable or proved) for a, flip, proved in rows], next_state

    def _perturb(self, attack: Attack, victim: Victim, obs: Tensor, rng: Draws) -> Tensor:
        low, high = limits(obs, self._eps)  # before the attack, which might write to `obs`
        eps = torch.full((len(obs), *[1] * (obs.ndim - 1)), self._eps, device=obs.device)
        with torch.enable_grad():
            candidate = attack.perturb(victim, obs, eps, rng)
        victim._check_gradients()
        name = type(attack).__name__
        if not isinstance(candidate, Tensor) or candidate.shape != low.shape:
            raise UsageError(f"The attack {name} must return a tensor of the shape it was given, {tuple(low.shape)}.")
        if candidate.isnan().any():
            raise UsageError(f"The attack {name} returned NaN, so the run stopped and no episode in play was scored.")
        return candidate.detach().to(low).clamp(low, high)
