"""Running a plan: split what is missing into jobs, and store the episodes as they arrive."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from robustbench_rl.devices import count_cores, describe_machine
from robustbench_rl.evaluation.attack_training import with_trained_attacks
from robustbench_rl.evaluation.episodes import EpisodeResult
from robustbench_rl.evaluation.jobs import Job
from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.evaluation.progress import ProgressBar
from robustbench_rl.evaluation.sharing import share_out
from robustbench_rl.evaluation.store import Store
from robustbench_rl.files import claim_folder
from robustbench_rl.leaderboard.columns import Cell
from robustbench_rl.leaderboard.sources import RUN_MANIFEST, protocol_of
from robustbench_rl.workers.choice import open_pool
from robustbench_rl.workers.pool import Pool


def execute(plan: EvaluationPlan, folder: Path, show_progress: bool, report: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The folder's leaderboard and the episodes behind it, once the plan is complete."""
    settings = plan.settings
    with open_pool(plan.device, settings.workers, settings.cluster) as pool, claim_folder(folder, RUN_MANIFEST):
        store, machine = Store(folder), pool.ask(partial(describe_machine, plan.device))
        store.admit(plan.identity, list(plan.cells), settings.episodes, machine, plan.inapplicable)
        try:
            missing = with_trained_attacks(dict(_missing(plan, store)), plan.identity, folder, pool, show_progress)
            _play(plan, missing, store, pool, show_progress)
        finally:
            pool.close()
            store.save()
            results = store.results()
            leaderboard = results.leaderboard()
            if report and len(leaderboard):
                from robustbench_rl.leaderboard.report import write_report  # matplotlib is slow to import

                write_report(folder, leaderboard, results.provenance)
        return leaderboard, results.episodes


def _missing(plan: EvaluationPlan, store: Store) -> Iterator[tuple[Cell, Job]]:
    for cell, job in plan.cells.items():
        if seeds := tuple(job.seeds[index] for index in store.missing(cell, len(job.seeds))):
            yield cell, replace(job, seeds=seeds)


def _play(plan: EvaluationPlan, missing: dict[Cell, Job], store: Store, pool: Pool, show_progress: bool) -> None:
    pending = share_out(missing.items(), pool.count)
    # A CPU's workers take every core. A GPU's leave most of them to the games.
    spare_cores = max(pool.ask(count_cores) // pool.count - 1, 1) if plan.device.type == "cuda" else 0
    jobs = [replace(job, emulator_processes=spare_cores) for _, job in pending]
    protocols = {env: protocol_of(env, rules) for env, rules in plan.identity["envs"].items()}
    with ProgressBar(jobs, show_progress) as progress:
        for index, event in pool.run(jobs):
            cell, job = pending[index]
            if isinstance(event, EpisodeResult):
                cell = cell._replace(eps=event.eps)
                values = {"seed": event.seed, "return": event.total, "length": event.length}
                values |= {"truncated": event.truncated, "flips": event.flips, **job.method.extra_columns(event)}
                episode = event.seed - plan.cells[cell].seeds[0]
                store.add(cell, episode, {**values, "trace": event.trace, "protocol": protocols[cell.env]})
            store.save_if_due()
            progress.update(index, event)
