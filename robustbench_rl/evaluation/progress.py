"""A progress bar that moves while long episodes are still in play."""

import sys
from collections.abc import Sequence
from typing import Self

from tqdm import tqdm

from robustbench_rl.evaluation.episodes import EpisodeResult, InPlay
from robustbench_rl.evaluation.jobs import Job


class ProgressBar:
    """Counts estimated work, since the episodes of a batch all end at about the same time."""

    def __init__(self, jobs: Sequence[Job], show: bool) -> None:
        self._jobs = jobs
        self._ended: list[set[tuple[float, int]]] = [set() for _ in jobs]
        self._longest = [0] * len(jobs)
        self._credit = [0.0] * len(jobs)
        self._episodes_ended, self._episodes = 0, sum(job.episodes for job in jobs)
        self._bar = tqdm(
            total=sum(job.cost for job in jobs),
            disable=not (show and jobs),
            bar_format="{percentage:3.0f}%|{bar}| {elapsed} gone, about {remaining} left{postfix}",
            smoothing=0,
            miniters=0,
            mininterval=0.5 if sys.stderr.isatty() else 30,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def update(self, index: int, event: EpisodeResult | InPlay) -> None:
        job, ended, partly = self._jobs[index], self._ended[index], 0.0
        if isinstance(event, EpisodeResult):
            self._episodes_ended += (event.eps, event.seed) not in ended
            ended.add((event.eps, event.seed))
            self._longest[index] = max(self._longest[index], event.length)
        else:
            expected = self._longest[index] or job.typical_steps
            partly = sum(min(length / expected, 0.95) for length in event.lengths)
        credit = max(job.cost * min((len(ended) + partly) / job.episodes, 1), self._credit[index])
        self._bar.set_postfix_str(f"{self._episodes_ended}/{self._episodes} episodes", refresh=False)
        if not self._bar.disable:
            self._bar.update(min(credit - self._credit[index], self._bar.total - self._bar.n))
        self._credit[index] = credit
