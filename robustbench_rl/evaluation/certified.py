"""Playing by bounds in place of an attack (RADIAL: Oikarinen et al., 2021)."""

import torch
from torch import Tensor

from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.bounds.action_range import ActionRange
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.evaluation.episodes import Decision, TimeStep
from robustbench_rl.threat_model import ThreatModel


class BoundedActor:
    """Counts certified steps. With `worst`, it takes the lowest-scored possible action."""

    repeatable = True

    def __init__(self, runner: Runner, certifier: Certifier, threat: ThreatModel, eps: float, worst: bool) -> None:
        self.runner, self._certifier, self._worst = runner, certifier, worst
        self.bounds = certifier.bounds
        self._threat, self._radius = threat, threat.radius(eps)

    def options(self, obs: Tensor) -> list[list[Decision]]:
        """For each row, a decision for each possible action: lowest score first, the clean action last."""
        scores = self.runner.scores(obs, None)
        possible = self._certifier.possible(self._threat.ball(obs, self._radius), scores).tolist()
        # A stable sort breaks ties as argmax does.
        ranking = torch.sort(scores, dim=1, descending=True, stable=True).indices.tolist()
        return [
            [Decision(a, a != best_first[0], sum(allowed) == 1, reusable=True) for a in best_first[::-1] if allowed[a]]
            for best_first, allowed in zip(ranking, possible, strict=True)
        ]

    def decide(self, obs: Tensor, state: State, steps: list[TimeStep]) -> tuple[list[Decision], State]:
        return [choices[0 if self._worst else -1] for choices in self.options(obs)], None


class BoundedBoxActor:
    """Plays clean. A step is certified if no flip is possible, and its regret is the most that its action can move."""

    repeatable = True

    def __init__(self, runner: Runner, reach: ActionRange, threat: ThreatModel, eps: float) -> None:
        self.runner, self._reach, self._threat, self._radius = runner, reach, threat, threat.radius(eps)
        self.bounds = reach.bounds

    def decide(self, obs: Tensor, state: State, steps: list[TimeStep]) -> tuple[list[Decision], State]:
        space, scores = self.runner.action_space, self.runner.scores(obs, None)
        action = space.greedy(scores)
        farthest = self._reach.farthest(self._threat.ball(obs, self._radius), action)
        certified, shift = ~space.differ(action, farthest), space.regret(scores, action, farthest)
        rows = zip(space.for_game(action), certified.tolist(), shift.tolist(), strict=True)
        return [Decision(taken, False, safe, True, moved) for taken, safe, moved in rows], None
