"""The certified return of a smoothed agent. Its episodes are the clean ones, and the tables compute the bound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.evaluation.under_attack import UnderAttack
from robustbench_rl.play.episodes import EpisodeResult, InPlay
from robustbench_rl.play.jobs import Job, Method


@dataclass(frozen=True)
class UnderSmoothing(Method):
    smooth: float
    least: float  # that an episode can score

    @property
    def plays_clean(self) -> bool:
        return True

    def check(self, job: Job) -> None:
        if not self.smooth:
            raise UnsupportedError(
                "It needs noise on the observations. Pass --smooth SIGMA, or better, train with that."
            )
        if not math.isfinite(self.least):
            raise UnsupportedError(
                f"It needs the least that an episode of {job.model.env.id} can score. Give that with --least-return."
            )

    def play(self, job: Job) -> Iterator[EpisodeResult | InPlay]:
        return replace(job, method=UnderAttack(), grid=(0,))()

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        if result.total < self.least:
            raise UsageError(
                f"An episode scored {result.total:g}, so --least-return {self.least:g} is false. Lower it."
            )
        return {"lower_bound": self.least, "smooth": self.smooth}
