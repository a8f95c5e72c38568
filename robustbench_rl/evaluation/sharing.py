"""Joining and splitting jobs, so that batches are full and workers are busy."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import accumulate

from robustbench_rl.evaluation.jobs import Job
from robustbench_rl.leaderboard.columns import Cell

_FEWEST_EPISODES = 4  # in a job split off to keep a worker busy; fewer make poor batches
_QUICK_SHARE = 0.05  # of all the work
_SLACK = 0.25  # a job stays whole up to this much more than one worker's share
_SLACK_WITH_CACHE = 0.5  # each part would attack many of the same frames


def share_out(cells: Iterable[tuple[Cell, Job]], workers: int) -> list[tuple[Cell, Job]]:
    """Each job with its first cell. Cells that differ only in eps share a job, to fill its batches."""
    joined: dict[Hashable, tuple[Cell, Job]] = {}
    for cell, job in cells:
        key = cell._replace(eps=0), job.method.batch_key(job), job.seeds
        first, shared = joined.get(key, (cell, None))
        joined[key] = first, replace(job, grid=shared.grid + job.grid) if shared else job
    total = sum(job.cost for _, job in joined.values())
    wanted = [math.ceil(workers * job.cost / total - _slack(job)) for _, job in joined.values()]
    if workers in wanted:  # one job takes every worker, and most would idle through a whole one after it
        wanted = [workers] * len(wanted)
    pairs = zip(joined.values(), wanted, strict=True)
    jobs = [(cell, part) for (cell, job), count in pairs for part in _parts(job, count)]
    return _in_order(jobs)


def _slack(job: Job) -> float:
    return _SLACK_WITH_CACHE if job.new_frames < 1 else _SLACK


def _in_order(jobs: list[tuple[Cell, Job]]) -> list[tuple[Cell, Job]]:
    """The quickest few, for a first table. Then the costliest first, so that no worker is left with a long one."""
    rising = sorted(jobs, key=lambda pair: pair[1].cost)
    so_far = list(accumulate(job.cost for _, job in rising))
    quick = sum(cost <= _QUICK_SHARE * so_far[-1] for cost in so_far)
    return rising[:quick] + sorted(rising[quick:], key=lambda pair: -pair[1].cost)


def _parts(job: Job, wanted: int) -> list[Job]:
    if 1 < len(job.grid) <= wanted:  # different eps share no cached frame
        return [part for eps in job.grid for part in _parts(replace(job, grid=(eps,)), round(wanted / len(job.grid)))]
    parts = max(1, min(wanted, len(job.seeds), job.episodes // _FEWEST_EPISODES))
    return [replace(job, seeds=job.seeds[part::parts]) for part in range(parts)]
