"""What a run shows while it works: each row as it finishes, and the time that is left."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import pandas as pd
from tqdm import tqdm

from robustbench_rl.eps import format_eps
from robustbench_rl.evaluation.blind import BlindPlay
from robustbench_rl.play.episodes import EpisodeResult, InPlay
from robustbench_rl.play.jobs import Job
from robustbench_rl.results.schema import CERTIFIED_RETURN, Cell

_SECONDS_BEFORE_ESTIMATE = 5
_LEAST_GROWTH = 1.3  # of the length of an episode that has outlasted the others
_TRUSTED_SECONDS = 10  # after this long, a group of jobs is judged more by its own pace than by the whole run's


@dataclass
class _JobProgress:
    job: Job
    started: float | None = None
    seconds: float = 0.0
    in_play: Sequence[int] = ()  # the lengths of unfinished episodes
    ended: dict[tuple[float, int], int] = field(default_factory=dict)  # the lengths of the others, by eps and seed

    def update(self, event: EpisodeResult | InPlay) -> None:
        self.started = self.started or time.monotonic()
        self.seconds = time.monotonic() - self.started
        if isinstance(event, InPlay):
            self.in_play = event.lengths
        else:
            self.ended[event.eps, event.seed] = event.length
            self.in_play = self.in_play[1:]

    @property
    def work_done(self) -> float:
        return self.job.step_cost * (sum(self.ended.values()) + sum(self.in_play))

    def work_left(self, usual_length: float) -> float:
        """The first episodes to end are the shortest, so they count only once they are the majority."""
        job, ended, in_play = self.job, self.ended.values(), self.in_play
        usual = fmean(ended) if len(ended) > len(in_play) else usual_length
        steps = sum(min(max(usual, _LEAST_GROWTH * length), job.max_steps) - length for length in in_play)
        return job.step_cost * (steps + usual * max(job.episodes - len(ended) - len(in_play), 0))


def _pace(jobs: Iterable[_JobProgress], expected: float) -> float:
    """Seconds for each unit of work."""
    timed = [(_TRUSTED_SECONDS, _TRUSTED_SECONDS / expected), *((job.seconds, job.work_done) for job in jobs)]
    return sum(seconds for seconds, _ in timed) / sum(work for _, work in timed)


class ProgressBar(tqdm):  # type: ignore[misc]
    def __init__(self, jobs: Sequence[Job], workers: int, show: bool, baselines: Iterable[BlindPlay] = ()) -> None:
        super().__init__(
            total=1, disable=not (show and jobs), bar_format="{percentage:3.0f}%|{bar}| {elapsed} gone{postfix}"
        )
        self._jobs, self._workers, self._baselines = list(map(_JobProgress, jobs)), workers, set(baselines)
        self._began = self._next_refresh = time.monotonic()
        self._widths = [
            max(map(len, names), default=0)
            for names in ([job.model.name for job in jobs], [job.method.label for job in jobs])
        ]

    def report(self, index: int, event: EpisodeResult | InPlay) -> None:
        self._jobs[index].update(event)
        if time.monotonic() >= self._next_refresh:
            self.show_status()

    def finish_baseline(self, play: BlindPlay) -> None:
        self._baselines.discard(play)

    def show_row(self, cell: Cell, returns: "pd.Series[float]") -> None:
        if not self.disable and cell.attack != CERTIFIED_RETURN:  # whose figure is not their mean
            error = f" ± {returns.sem():.2f}" if len(returns) > 1 else ""
            what = f"{cell.model:{self._widths[0]}}  {cell.attack:{self._widths[1]}}  eps {format_eps(cell.eps):5}"
            self.write(f"{what} {returns.mean():8.2f}{error}", file=sys.stderr)

    def seconds_left(self) -> float:
        """Each attack on each game goes on at the pace that it has shown. No job is shared between workers."""
        overall = max(sum(each.seconds for each in self._jobs), 1e-3) / max(
            sum(each.work_done for each in self._jobs), 1
        )
        alike, lengths = defaultdict[tuple[str, str], list[_JobProgress]](list), defaultdict[str, list[int]](list)
        for each in self._jobs:
            alike[each.job.model.env.id, each.job.method.label].append(each)
            lengths[each.job.model.env.id] += each.ended.values() if len(each.ended) == each.job.episodes else ()
        left = [overall * play.cost for play in self._baselines]
        for (game, _), jobs in alike.items():
            pace, usual_length = _pace(jobs, overall), fmean(lengths[game] or [jobs[0].job.typical_steps])
            left += [pace * each.work_left(usual_length) for each in jobs]
        return max(sum(left) / self._workers, *left)

    def show_status(self) -> None:
        if self.disable:
            return
        ended, episodes = sum(len(each.ended) for each in self._jobs), sum(each.job.episodes for each in self._jobs)
        done, gone = ended == episodes and not self._baselines, time.monotonic() - self._began
        status, self.n = f"{ended}/{episodes} episodes", float(done)
        if gone > _SECONDS_BEFORE_ESTIMATE and not done:
            left = self.seconds_left()
            status, self.n = f"about {self.format_interval(left)} left, {status}", min(gone / (gone + left), 0.99)
        self.set_postfix_str(status)
        self._next_refresh = time.monotonic() + redraw_seconds()


def redraw_seconds() -> float:
    """The time between two redraws of a progress bar. A log file gets few lines."""
    return 0.5 if sys.stderr.isatty() else 30
