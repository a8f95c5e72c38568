"""What a run shows while it works: each row as it finishes, and the time that is left."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import pandas as pd
from tqdm import tqdm

from robustbench_rl.eps import format_eps
from robustbench_rl.evaluation.episodes import EpisodeResult, InPlay
from robustbench_rl.evaluation.jobs import Job
from robustbench_rl.evaluation.speed import expected_seconds
from robustbench_rl.leaderboard.columns import Cell

_SECONDS_BEFORE_TIMING = 5  # a shorter run needs no estimate
_LEAST_GROWTH = 1.25  # of the length of an episode that has outlasted the others
_TRUSTED_SHARE = 0.15  # of a job, after which its own pace counts for more than what was expected


@dataclass
class _JobProgress:
    job: Job
    expected: float  # in any unit that all jobs share
    share: float = 0.0  # done so far
    seconds: float = 0.0  # that this took
    started: float | None = None
    ended: dict[tuple[float, int], int] = field(default_factory=dict)  # their lengths, by eps and seed

    def update(self, event: EpisodeResult | InPlay) -> None:
        now = time.monotonic()
        self.started = self.started or now
        if isinstance(event, InPlay):
            self.share = self._share_of_steps(event.lengths)
        else:
            self.ended[event.eps, event.seed] = event.length
            if len(self.ended) == self.job.episodes:
                self.share = 1
        self.seconds = now - self.started

    def _share_of_steps(self, in_play: Sequence[int]) -> float:
        job, ended = self.job, self.ended.values()
        # The first episodes to end are the shortest, and say little about the rest.
        usual = sum(ended) / len(ended) if len(ended) > len(in_play) else job.typical_steps
        to_come = sum(min(max(usual, _LEAST_GROWTH * length), job.max_steps) - length for length in in_play)
        to_come += usual * max(job.episodes - len(ended) - len(in_play), 0)
        played = sum(ended) + sum(in_play)
        return played / max(played + to_come, 1)

    def seconds_left(self, seconds_per_unit: float) -> float:
        done = self.share + _TRUSTED_SHARE
        whole = (self.seconds + _TRUSTED_SHARE * self.expected * seconds_per_unit) / done
        return (1 - self.share) * whole


class ProgressBar:
    def __init__(self, jobs: Sequence[Job], workers: int, show: bool) -> None:
        self._jobs, self._workers = [_JobProgress(job, job.cost) for job in jobs], workers
        self._started, self._timed, self._next_refresh = time.monotonic(), False, 0.0
        self._interval = 0.5 if sys.stderr.isatty() else 30
        self._name_width = max((len(job.model.name) for job in jobs), default=0)
        self._label_width = max((len(job.method.label) for job in jobs), default=0)
        self._bar = tqdm(
            total=1, disable=not (show and jobs), bar_format="{percentage:3.0f}%|{bar}| {elapsed} gone{postfix}"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._refresh()
        self._bar.close()

    def update(self, index: int, event: EpisodeResult | InPlay) -> None:
        self._jobs[index].update(event)
        if self._bar.disable or time.monotonic() < self._next_refresh:
            return
        if not self._timed and time.monotonic() > self._started + _SECONDS_BEFORE_TIMING:
            for each, seconds in zip(self._jobs, expected_seconds([each.job for each in self._jobs]), strict=True):
                each.expected = seconds
            self._timed = True
        self._refresh()
        self._next_refresh = time.monotonic() + self._interval

    def show_row(self, cell: Cell, returns: "pd.Series[float]") -> None:
        if not self._bar.disable:
            error = f" ± {returns.sem():.2f}" if len(returns) > 1 else ""
            what = f"{cell.model:{self._name_width}}  {cell.attack:{self._label_width}}  eps {format_eps(cell.eps):5}"
            self._bar.write(f"{what} {returns.mean():8.2f}{error}", file=sys.stderr)

    def seconds_left(self) -> float:
        """The jobs so far show how far the timings are off. A job cannot be shared between workers."""
        prior = 0.05 * sum(each.expected for each in self._jobs)
        taken = sum(each.seconds for each in self._jobs)
        done = sum(each.share * each.expected for each in self._jobs)
        left = [each.seconds_left((taken + prior) / (done + prior)) for each in self._jobs]
        return max(sum(left) / self._workers, *left)

    def _refresh(self) -> None:
        ended, episodes = sum(len(each.ended) for each in self._jobs), sum(each.job.episodes for each in self._jobs)
        status, self._bar.n = f"{ended}/{episodes} episodes", float(ended == episodes)
        if self._timed and ended < episodes:
            gone, left = time.monotonic() - self._started, self.seconds_left()
            status, self._bar.n = f"about {tqdm.format_interval(left)} left, {status}", gone / (gone + left)
        self._bar.set_postfix_str(status)
