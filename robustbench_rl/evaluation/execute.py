"""Running a plan: split what is missing into jobs, and store the episodes as they arrive."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from robustbench_rl.devices import describe_machine
from robustbench_rl.evaluation.jobs import Job
from robustbench_rl.evaluation.plan import Plan
from robustbench_rl.evaluation.progress import Progress
from robustbench_rl.evaluation.rollout import Episode
from robustbench_rl.evaluation.store import Store
from robustbench_rl.files import claim_folder
from robustbench_rl.leaderboard.columns import Cell
from robustbench_rl.leaderboard.sources import RUN_MANIFEST, protocol_of
from robustbench_rl.workers.choice import open_pool
from robustbench_rl.workers.pool import Pool

_FEWEST_EPISODES = 4  # in a job split off to keep a worker busy; fewer make poor batches


def execute(plan: Plan, folder: Path, show_progress: bool, report: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The folder's leaderboard and the episodes behind it, once the plan is complete."""
    settings = plan.settings
    with open_pool(plan.device, settings.workers, settings.cluster) as pool, claim_folder(folder, RUN_MANIFEST):
        store, machine = Store(folder), pool.ask(partial(describe_machine, plan.device))
        store.admit(plan.identity, list(plan.cells), settings.episodes, machine, plan.inapplicable)
        try:
            _play(plan, store, pool, show_progress)
        finally:
            pool.close()
            store.save()
            results = store.results()
            leaderboard = results.leaderboard()
            if report and len(leaderboard):
                from robustbench_rl.leaderboard.report import write_report  # matplotlib is slow to import

                write_report(folder, leaderboard, results.provenance)
        return leaderboard, results.episodes


def _split(plan: Plan, store: Store, workers: int) -> list[tuple[Cell, Job]]:
    """Costliest first. A cell stays whole, to share its cache, unless it is more than one worker's part."""
    pending = {
        cell: replace(job, seeds=[job.seeds[index] for index in missing])
        for cell, job in plan.cells.items()
        if (missing := store.missing(cell, len(job.seeds)))
    }
    fair_share = sum(job.cost for job in pending.values()) / workers
    jobs = []
    for cell, job in pending.items():
        parts = max(1, min(math.ceil(job.cost / fair_share - 0.25), len(job.seeds) // _FEWEST_EPISODES))
        jobs += [(cell, replace(job, seeds=job.seeds[part::parts])) for part in range(parts)]
    return sorted(jobs, key=lambda pair: -pair[1].cost)


def _play(plan: Plan, store: Store, pool: Pool, show_progress: bool) -> None:
    pending = _split(plan, store, pool.count)
    jobs = [job for _, job in pending]
    protocols = {env: protocol_of(env, rules) for env, rules in plan.identity["envs"].items()}
    with Progress(jobs, show_progress) as progress:
        for index, event in pool.run(jobs):
            cell, job = pending[index]
            if isinstance(event, Episode):
                values = {"seed": event.seed, "return": event.total, "length": event.length}
                values |= {"truncated": event.truncated, "flips": event.flips, **job.method.extra_columns(event)}
                episode = event.seed - plan.cells[cell].seeds[0]
                store.add(cell, episode, {**values, "trace": event.trace, "protocol": protocols[cell.env]})
            store.save_if_due()
            progress.update(index, event)
