"""Running a plan: split what is missing into jobs, and store the episodes as they arrive."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from robustbench_rl.devices import count_cores, describe_machine, has_fast_bfloat16
from robustbench_rl.envs.base import Repeats
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import FalseCertificateError
from robustbench_rl.evaluation.attack_training import with_trained_attacks
from robustbench_rl.evaluation.blind import BlindPlay
from robustbench_rl.evaluation.episodes import EpisodeResult
from robustbench_rl.evaluation.jobs import Job
from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.evaluation.progress import ProgressBar
from robustbench_rl.evaluation.sharing import share_out
from robustbench_rl.evaluation.store import Store
from robustbench_rl.files import claim_folder
from robustbench_rl.leaderboard.columns import CLEAN, DEFAULT_UNIT, IGNORES_SEED, NO_BETTER_THAN_BLIND, OWN_LIMIT, Cell
from robustbench_rl.leaderboard.manifest import RUN_MANIFEST, UNRECORDED, protocol_of
from robustbench_rl.leaderboard.sources import warn_of_remarks
from robustbench_rl.leaderboard.tables import clipping_notes
from robustbench_rl.workers.choice import open_pool
from robustbench_rl.workers.pool import Pool

log = logging.getLogger(__name__)

_TABLES = ("leaderboard.csv", "leaderboard.md", "leaderboard.tex", "index.html")


def execute(plan: EvaluationPlan, folder: Path, show_progress: bool, report: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The folder's leaderboard and the episodes behind it, once the plan is complete."""
    settings = plan.settings
    with open_pool(plan.device, settings.workers, settings.cluster) as pool, claim_folder(folder, RUN_MANIFEST):
        store, machine = Store(folder, report), pool.ask(partial(describe_machine, plan.device))
        precisions = _precisions(plan, store, pool.ask(partial(has_fast_bfloat16, plan.device)))
        store.admit(plan, precisions, machine)
        try:
            missing = dict(_missing(plan, store, precisions))
            learning = {cell: job for cell, job in missing.items() if job.method.has_training}
            ready = {cell: job for cell, job in missing.items() if cell not in learning}
            _play(plan, ready, store, pool, show_progress)
            if learning:
                store.save()  # before the long training, and so that no baseline is played twice
                trained = with_trained_attacks(learning, plan, folder, pool, show_progress)
                _play(plan, trained, store, pool, show_progress)
        finally:
            pool.close()
            store.save()
            results = store.results()
            warn_of_remarks(results)
            try:
                leaderboard = results.leaderboard()
            except FalseCertificateError:
                for name in _TABLES:  # an earlier command's would go on showing the certificate
                    (folder / name).unlink(missing_ok=True)
                raise
            if report and len(leaderboard):
                from robustbench_rl.leaderboard.report import write_report  # matplotlib is slow to import

                write_report(folder, leaderboard, results.provenance)
        _warn_of_blind_policies(plan, leaderboard)
        for note in clipping_notes(leaderboard):
            log.warning(note)
        return leaderboard, results.episodes


def _precisions(plan: EvaluationPlan, store: Store, fast_bfloat16: bool) -> dict[Cell, str]:
    """`auto` goes on in the precision that a cell began with, on whatever machine."""
    found = {}
    for cell, job in plan.cells.items():
        if precision := job.method.precision_used(job, fast_bfloat16):
            automatic = getattr(plan.settings, "precision", None) == "auto"
            stored = store.precision(cell)
            # Format 1 recorded what was asked for, even where the search could only be in float32.
            found[cell] = (
                stored if stored and (automatic or stored == getattr(plan.settings, "precision", None)) else precision
            )
    return found


def _missing(plan: EvaluationPlan, store: Store, precisions: dict[Cell, str]) -> Iterator[tuple[Cell, Job]]:
    for cell, job in plan.cells.items():
        if seeds := tuple(job.seeds[index] for index in store.missing(cell, len(job.seeds))):
            method = (
                job.method.in_precision(precisions[cell])
                if precisions.get(cell, UNRECORDED) != UNRECORDED
                else job.method
            )
            yield cell, replace(job, seeds=seeds, method=method)


def _missing_baselines(plan: EvaluationPlan, store: Store) -> dict[BlindPlay, list[Cell]]:
    """Models that play one game share its baseline."""
    wanted = defaultdict[BlindPlay, list[Cell]](list)
    for cell, job in plan.cells.items():
        if cell.attack == CLEAN and (count := store.episodes_without_baseline(cell, len(job.seeds))):
            env = job.model.env
            if env.source is None:
                env = env.model_copy(update={"frames": None})
            if env.normaliser:
                env = env.model_copy(update={"normaliser": None, "eps_unit": "raw", "unclipped_actions": None})
            wanted[BlindPlay(env, range(job.seeds[0], job.seeds[0] + count), job.max_steps)].append(cell)
    return wanted


def _play(plan: EvaluationPlan, missing: dict[Cell, Job], store: Store, pool: Pool, show_progress: bool) -> None:
    pending, baselines = share_out(missing.items(), pool.count), _missing_baselines(plan, store)
    # A CPU's workers take every core. A GPU's leave most of them to the games.
    spare_cores = max(pool.ask(count_cores) // pool.count - 1, 1) if plan.device.type == "cuda" else 0
    jobs = [replace(job, emulator_processes=spare_cores) for _, job in pending]
    protocols = {env: protocol_of(env, rules) for env, rules in plan.identity["envs"].items()}
    work: list[Any] = [*jobs, *baselines]
    events: Iterator[tuple[int, Any]] = pool.run(work, alone=len(jobs) <= 1)
    with ProgressBar(jobs, pool.count, show_progress, baselines) as progress:
        for index, event in events:
            if index >= len(jobs):
                for cell in baselines[work[index]]:
                    store.add_baseline(cell, event)
                progress.finish_baseline(work[index])
                continue
            cell, job = pending[index]
            if isinstance(event, EpisodeResult):
                cell = cell._replace(eps=event.eps)
                row = _row(job, event) | {"protocol": protocols[cell.env]}
                store.add(cell, event.seed - plan.cells[cell].seeds[0], row)
            for finished in store.save_if_due():
                progress.show_row(*finished)
            progress.update(index, event)


def _row(job: Job, result: EpisodeResult) -> dict[str, Any]:
    env = job.model.env
    flags = [*result.flags.split(), *[IGNORES_SEED] * bool(env.source and env.source.repeats == Repeats.NEVER)]
    if result.truncated and (result.length < job.max_steps or result.length == describe(env).own_limit):
        flags.append(OWN_LIMIT)
    return {
        "eps_unit": env.eps_unit or DEFAULT_UNIT,
        "seed": result.seed,
        "return": result.total,
        "length": result.length,
        "truncated": result.truncated,
        "flips": result.flips,
        "flags": " ".join(flags),
        "trace": result.trace,
        "game": result.game,
        **job.method.extra_columns(result),
    }


def _warn_of_blind_policies(plan: EvaluationPlan, leaderboard: pd.DataFrame) -> None:
    """A policy that gets other inputs than it was trained on fails in no other way."""
    for row in leaderboard[leaderboard["attack"] == CLEAN].to_dict("records"):
        job = plan.cells.get(Cell(row["env"], row["model"], CLEAN, 0.0))
        if job and job.model.agent == "own" and NO_BETTER_THAN_BLIND in row["flags"]:
            log.warning(
                f"{row['model']} scores {row['mean']:.2f} clean, which does not beat blind play's {row['blind']:.2f} "
                f"beyond noise. Does it get what it was trained on? It gets --inputs {job.model.env.inputs or 'unit'}. "
                "The choices are unit, for [0, 1] with channels first, and raw, for what the game gives."
            )
