"""The three certificates, which play by bounds in place of an attack (RADIAL: Oikarinen et al., 2021)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.bounds.certifier import ActionRange, Certifier, require_sound
from robustbench_rl.play.episodes import Decision, EpisodeResult, InPlay
from robustbench_rl.play.jobs import Job, Method
from robustbench_rl.play.rollout import roll_out
from robustbench_rl.threats.base import Norm
from robustbench_rl.threats.ledger import TimeStep
from robustbench_rl.threats.linf import Linf


class BoundedActor:
    """Counts certified steps. With `worst`, it takes the lowest-scored possible action."""

    repeatable = True

    def __init__(self, runner: Runner, certifier: Certifier, threat: Norm, eps: float, worst: bool) -> None:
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

    def __init__(self, runner: Runner, reach: ActionRange, threat: Norm, eps: float) -> None:
        self.runner, self._reach, self._threat, self._radius = runner, reach, threat, threat.radius(eps)
        self.bounds = reach.bounds

    def decide(self, obs: Tensor, state: State, steps: list[TimeStep]) -> tuple[list[Decision], State]:
        space, scores = self.runner.action_space, self.runner.scores(obs, None)
        action = space.greedy(scores)
        farthest = self._reach.farthest(self._threat.ball(obs, self._radius), action)
        certified, shift = ~space.differ(action, farthest), space.regret(scores, action, farthest)
        rows = zip(space.for_game(action), certified.tolist(), shift.tolist(), strict=True)
        return [Decision(taken, False, safe, True, moved) for taken, safe, moved in rows], None


@dataclass(frozen=True)
class UnderBounds(Method):
    """The certification rate, or with `worst` the greedy worst case."""

    backend: str
    worst: bool = False
    threat: Norm = field(default_factory=Linf)

    def actor(self, job: Job) -> BoundedActor | BoundedBoxActor:
        runner, threat = job.runner(), self.threat.on(job.model.env)
        return BoundedActor(runner, Certifier(runner, self.backend), threat, job.eps, self.worst)

    def check(self, job: Job) -> None:
        actor = self.actor(job)
        require_sound(actor.bounds, actor.runner, job.model.env, self.threat.on(job.model.env), job.grid)

    def play(self, job: Job) -> Iterator[EpisodeResult | InPlay]:
        return roll_out(job, self.actor(job))

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        return {"certified": result.certified}


class UnderBoxBounds(UnderBounds):
    """The certification rate for box actions, with the bound on how far they can move."""

    def actor(self, job: Job) -> BoundedBoxActor:
        runner = job.runner()
        return BoundedBoxActor(runner, ActionRange(runner, self.backend), self.threat.on(job.model.env), job.eps)

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        shift = result.regret / result.length
        return super().extra_columns(result) | {"action_shift": shift if math.isfinite(shift) else None}
