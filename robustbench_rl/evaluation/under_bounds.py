"""The methods that play by bounds: the three certificates."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from robustbench_rl.bounds.action_range import ActionRange
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.bounds.trial import require_sound
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.evaluation.certified import BoundedActor, BoundedBoxActor
from robustbench_rl.evaluation.episodes import EpisodeResult, InPlay
from robustbench_rl.evaluation.jobs import Job, Method
from robustbench_rl.evaluation.rollout import roll_out
from robustbench_rl.evaluation.worst_case import WorstCaseSearch


@dataclass(frozen=True)
class UnderBounds(Method):
    """The certification rate, or with `worst` the greedy worst case."""

    backend: str
    worst: bool = False

    def actor(self, job: Job) -> BoundedActor | BoundedBoxActor:
        runner, threat = job.runner(), describe(job.model.env).threat
        return BoundedActor(runner, Certifier(runner, self.backend), threat, job.eps, self.worst)

    def check(self, job: Job) -> None:
        actor = self.actor(job)
        require_sound(actor.bounds, actor.runner, job.model.env, job.grid)

    def play(self, job: Job) -> Iterator[EpisodeResult | InPlay]:
        return roll_out(job, self.actor(job))

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        return {"certified": result.certified}


class UnderBoxBounds(UnderBounds):
    """The certification rate for box actions, with the bound on how far they can move."""

    def actor(self, job: Job) -> BoundedBoxActor:
        runner = job.runner()
        return BoundedBoxActor(runner, ActionRange(runner, self.backend), describe(job.model.env).threat, job.eps)

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        shift = result.regret / result.length
        return super().extra_columns(result) | {"action_shift": shift if math.isfinite(shift) else None}


@dataclass(frozen=True, kw_only=True)
class UnderSearch(UnderBounds):
    """The absolute worst case."""

    budget: int

    @property
    def cost(self) -> float:
        return 20.0

    def check(self, job: Job) -> None:
        super().check(job)
        with closing(make_env(job.model.env)) as env:
            env.reset(job.seeds[0])
            env.snapshot()

    def play(self, job: Job) -> Iterator[EpisodeResult | InPlay]:
        actor = self.actor(job)
        assert isinstance(actor, BoundedActor)
        events = WorstCaseSearch(actor, job.max_steps, self.budget, job.cache).play(job.model.env, job.seeds)
        return (replace(event, eps=job.eps) if isinstance(event, EpisodeResult) else event for event in events)

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        return super().extra_columns(result) | {"complete": result.complete}
