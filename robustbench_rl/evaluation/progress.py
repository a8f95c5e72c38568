"""What a run shows while it works: each row as it finishes, and the time that is left."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Self

import pandas as pd
from tqdm import tqdm

from robustbench_rl.eps import format_eps
from robustbench_rl.evaluation.blind import BlindPlay
from robustbench_rl.evaluation.episodes import EpisodeResult, InPlay
from robustbench_rl.evaluation.jobs import Job
from robustbench_rl.evaluation.speed import seconds_for_baseline, seconds_for_each_step
from robustbench_rl.leaderboard.columns import Cell

_SECONDS_BEFORE_TIMING = 5  # a shorter run needs no estimate
_LEAST_GROWTH = 1.3  # of the length of an episode that has outlasted the others
# A measured pace counts for more than the expected one after so much of a job, or so long under one attack.
_TRUSTED_SHARE, _TRUSTED_SECONDS = 0.05, 10


@dataclass
class _JobProgress:
    job: Job
    step_cost: float  # expected, in any unit that all jobs share
    played: int = 0  # steps
    seconds: float = 0.0  # that they took
    started: float | None = None
    in_play: Sequence[int] = ()  # their lengths
    ended: dict[tuple[float, int], int] = field(default_factory=dict)  # their lengths, by eps and seed

    def update(self, event: EpisodeResult | InPlay) -> None:
        now = time.monotonic()
        self.started = self.started or now
        if isinstance(event, InPlay):
            self.in_play = event.lengths
            self.played, self.seconds = sum(self.ended.values()) + sum(self.in_play), now - self.started
        else:
            self.ended[event.eps, event.seed] = event.length
            if self.done:
                self.played, self.seconds = sum(self.ended.values()), now - self.started

    @property
    def done(self) -> bool:
        return len(self.ended) == self.job.episodes

    def steps_left(self, usual_length: float) -> float:
        job, ended, in_play = self.job, self.ended.values(), self.in_play
        if self.done:
            return 0
        # The first episodes to end are the shortest, and say little about the rest.
        usual = fmean(ended) if len(ended) > len(in_play) else usual_length
        to_come = sum(min(max(usual, _LEAST_GROWTH * length), job.max_steps) - length for length in in_play)
        return to_come + usual * max(job.episodes - len(ended) - len(in_play), 0)

    def seconds_left(self, steps_left: float, seconds_per_unit: float) -> float:
        prior = _TRUSTED_SHARE * max(self.played + steps_left, 1)
        return steps_left * (self.seconds + prior * self.step_cost * seconds_per_unit) / (self.played + prior)


def _usual_lengths(jobs: Sequence[_JobProgress]) -> list[float]:
    """Of each job's episodes: from finished jobs with its game and its method, or else with its game."""
    by_method, by_game = defaultdict[tuple[str, str], list[float]](list), defaultdict[str, list[float]](list)
    for each in jobs:
        if each.done:
            game, length = each.job.model.env.id, each.played / each.job.episodes
            by_method[game, each.job.method.label].append(length)
            by_game[game].append(length)
    return [
        fmean(by_method[job.model.env.id, job.method.label] or by_game[job.model.env.id] or [job.typical_steps])
        for job in (each.job for each in jobs)
    ]


def _pace(jobs: Sequence[_JobProgress], expected: float) -> float:
    """The seconds that these jobs have taken for each unit of their cost."""
    taken, done = sum(each.seconds for each in jobs), sum(each.played * each.step_cost for each in jobs)
    return (taken + _TRUSTED_SECONDS) / (done + _TRUSTED_SECONDS / expected)


def _paces(jobs: Sequence[_JobProgress]) -> list[float]:
    """Of each job's attack. Many searches stop early, so the timings are off by another factor for each."""
    by_method = defaultdict[str, list[_JobProgress]](list)
    for each in jobs:
        by_method[each.job.method.label].append(each)
    overall = _pace(jobs, expected=1)
    paces = {label: _pace(group, expected=overall) for label, group in by_method.items()}
    return [paces[each.job.method.label] for each in jobs]


class ProgressBar:
    def __init__(self, jobs: Sequence[Job], workers: int, show: bool, baselines: Iterable[BlindPlay] = ()) -> None:
        self._baseline_seconds = dict.fromkeys(baselines, 0.0)  # of those that are not done
        self._jobs, self._workers = [_JobProgress(job, job.step_cost) for job in jobs], workers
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
            for each, seconds in zip(self._jobs, seconds_for_each_step([each.job for each in self._jobs]), strict=True):
                each.step_cost = seconds
            self._baseline_seconds = {play: seconds_for_baseline(play) for play in self._baseline_seconds}
            self._timed = True
        self._refresh()
        self._next_refresh = time.monotonic() + self._interval

    def finish_baseline(self, play: BlindPlay) -> None:
        del self._baseline_seconds[play]

    def show_row(self, cell: Cell, returns: "pd.Series[float]") -> None:
        if not self._bar.disable:
            error = f" ± {returns.sem():.2f}" if len(returns) > 1 else ""
            what = f"{cell.model:{self._name_width}}  {cell.attack:{self._label_width}}  eps {format_eps(cell.eps):5}"
            self._bar.write(f"{what} {returns.mean():8.2f}{error}", file=sys.stderr)

    def seconds_left(self) -> float:
        """The jobs so far show how far the timings are off. A job cannot be shared between workers."""
        expected = zip(self._jobs, _usual_lengths(self._jobs), _paces(self._jobs), strict=True)
        left = [each.seconds_left(each.steps_left(length), pace) for each, length, pace in expected]
        left += self._baseline_seconds.values()
        return max(sum(left) / self._workers, *left)

    def _refresh(self) -> None:
        ended, episodes = sum(len(each.ended) for each in self._jobs), sum(each.job.episodes for each in self._jobs)
        done = ended == episodes and not self._baseline_seconds
        status, self._bar.n = f"{ended}/{episodes} episodes", float(done)
        if self._timed and not done:
            gone, left = time.monotonic() - self._started, self.seconds_left()
            status, self._bar.n = f"about {tqdm.format_interval(left)} left, {status}", gone / (gone + left)
        self._bar.set_postfix_str(status)
