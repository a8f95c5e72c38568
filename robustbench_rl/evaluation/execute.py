"""Running a plan: split what is missing into jobs, and store the episodes as they arrive."""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from robustbench_rl.devices import count_cores, describe_machine, has_fast_bfloat16
from robustbench_rl.envs.base import Repeats
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import FalseCertificateError
from robustbench_rl.evaluation.attack_training import with_trained_attacks
from robustbench_rl.evaluation.blind import BlindPlay
from robustbench_rl.evaluation.breaking import with_next_eps
from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.evaluation.progress import ProgressBar
from robustbench_rl.files import claim_folder
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job
from robustbench_rl.report.tables import clipping_notes
from robustbench_rl.results.manifest import RUN_MANIFEST, UNRECORDED, protocol_of
from robustbench_rl.results.schema import CLEAN, DEFAULT_UNIT, IGNORES_SEED, NO_BETTER_THAN_BLIND, TIME_LIMIT, Cell
from robustbench_rl.results.sources import warn_of_remarks
from robustbench_rl.results.store import Store
from robustbench_rl.workers.local import open_pool
from robustbench_rl.workers.pool import Pool

log = logging.getLogger(__name__)

_TABLES = ("leaderboard.csv", "leaderboard.md", "leaderboard.tex", "index.html")
_OF_A_NORMALISED_AGENT = ("normaliser", "eps_scale", "unclipped_actions")
_FEWEST_EPISODES = 4  # in a job split off to keep a worker busy; fewer make poor batches
_FEWEST_SMALL_ROWS = 16  # likewise on vectors, where a smaller batch takes as long
_QUICK_SHARE = 0.05  # of all the work
_SLACK = 0.25  # a job stays whole up to this much more than one worker's share
_SLACK_WITH_CACHE = 0.5  # each part would attack many of the same frames


def execute(plan: EvaluationPlan, folder: Path, show_progress: bool, report: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The folder's leaderboard and the episodes behind it, once the plan is complete."""
    settings = plan.settings
    with (
        open_pool(plan.device, settings.workers, settings.cluster, one_thread=True) as pool,
        claim_folder(folder, RUN_MANIFEST),
    ):
        store, machine = Store(folder, report), pool.ask(partial(describe_machine, plan.device))
        _admit(plan, store, pool, machine)
        try:
            _complete(plan, store, pool, show_progress)
            while plan.seeks_breaking_eps and (larger := with_next_eps(plan, store.results().leaderboard())):
                _admit(plan := larger, store, pool, machine)
                _complete(plan, store, pool, show_progress)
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
                from robustbench_rl.report.files import write_report  # slow to import

                write_report(folder, leaderboard, results.provenance)
        _warn_of_blind_policies(plan, leaderboard)
        for note in clipping_notes(leaderboard):
            log.warning(note)
        return leaderboard, results.episodes


def _admit(plan: EvaluationPlan, store: Store, pool: Pool, machine: dict[str, Any]) -> None:
    precisions = _precisions(plan, store, pool.ask(partial(has_fast_bfloat16, plan.device)))
    with_chance = [cell for cell, job in plan.cells.items() if job.method.could_foresee(job)]
    store.admit(replace(plan.manifest, precisions=precisions, machines=[machine]), with_chance)


def _complete(plan: EvaluationPlan, store: Store, pool: Pool, show_progress: bool) -> None:
    missing = dict(_missing(plan, store))
    learning = {cell: job for cell, job in missing.items() if job.method.has_training}
    _play(plan, {cell: job for cell, job in missing.items() if cell not in learning}, store, pool, show_progress)
    store.save()  # before any long training, and so that no baseline is played twice
    if learning:
        _play(plan, with_trained_attacks(learning, plan, store.folder, pool, show_progress), store, pool, show_progress)
        store.save()


def _precisions(plan: EvaluationPlan, store: Store, fast_bfloat16: bool) -> dict[Cell, str]:
    """The precision of each cell's search. With `auto`, a cell keeps the one that it began with."""
    found, asked = {}, getattr(plan.settings, "precision", None)
    for cell, job in plan.cells.items():
        if precision := job.method.precision_used(job, fast_bfloat16):
            stored = store.precision(cell)
            found[cell] = stored if stored and asked in ("auto", stored) else precision
    return found


def _missing(plan: EvaluationPlan, store: Store) -> Iterator[tuple[Cell, Job]]:
    for cell, job in plan.cells.items():
        if seeds := tuple(job.seeds[index] for index in store.missing(cell, len(job.seeds))):
            precision = store.precision(cell) or UNRECORDED
            method = job.method if precision == UNRECORDED else job.method.in_precision(precision)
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
                env = env.model_copy(update=dict.fromkeys(_OF_A_NORMALISED_AGENT) | {"eps_unit": "raw"})
            wanted[BlindPlay(env, range(job.seeds[0], job.seeds[0] + count), job.max_steps)].append(cell)
    return wanted


def _play(plan: EvaluationPlan, missing: dict[Cell, Job], store: Store, pool: Pool, show_progress: bool) -> None:
    twins = _twins(missing)
    pending = share_out([(cell, missing[cell]) for cell in twins], pool.count)
    baselines = _missing_baselines(plan, store)
    # A CPU's workers take every core. A GPU's leave most of them to the games.
    spare_cores = max(pool.ask(count_cores) // pool.count - 1, 1) if plan.device.type == "cuda" else 0
    jobs = [replace(job, emulator_processes=spare_cores) for _, job in pending]
    protocols = {env: protocol_of(env, rules) for env, rules in plan.manifest.identity["envs"].items()}
    work: list[Any] = [*jobs, *baselines]
    order = _in_order([each.cost for each in work])
    if pool.count == 1:  # no order saves time, and the agents' rows matter most
        order.sort(key=lambda at: at >= len(jobs))
    events: Iterator[tuple[int, Any]] = pool.run([work[at] for at in order], alone=len(jobs) <= 1)
    with ProgressBar(jobs, pool.count, show_progress, baselines) as progress:
        for place, event in events:
            index = order[place]
            if index >= len(jobs):
                for cell in baselines[work[index]]:
                    store.add_baseline(cell, event)
                progress.finish_baseline(work[index])
                continue
            cell, job = pending[index]
            if isinstance(event, EpisodeResult):
                for twin in twins[cell if job.method.plays_clean else cell._replace(eps=event.eps)]:
                    row = _row(missing[twin], event) | {"protocol": protocols[cell.env]}
                    store.add(twin, event.seed - plan.cells[twin].seeds[0], row)
            for finished in store.save_if_due():
                progress.show_row(*finished)
            progress.report(index, event)
        progress.show_status()


def _twins(missing: dict[Cell, Job]) -> dict[Cell, list[Cell]]:
    """The cells to play, each with all that take its episodes. A model's clean play is the same under every threat."""
    twins, firsts = defaultdict[Cell, list[Cell]](list), dict[Hashable, Cell]()
    for cell, job in missing.items():
        twins[firsts.setdefault((cell.env, cell.model, job.seeds) if job.method.plays_clean else cell, cell)].append(
            cell
        )
    return dict(twins)


def _row(job: Job, result: EpisodeResult) -> dict[str, Any]:
    env = job.model.env
    flags = [*result.flags.split(), *[IGNORES_SEED] * bool(env.source and env.source.repeats == Repeats.NEVER)]
    if result.truncated and (result.length < job.max_steps or result.length == describe(env).time_limit):
        flags.append(TIME_LIMIT)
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
        job = plan.cells.get(Cell(row["env"], row["model"], CLEAN, 0.0, row["threat"]))
        if job and job.model.agent == "own" and NO_BETTER_THAN_BLIND in row["flags"]:
            log.warning(
                f"{row['model']} scores {row['mean']:.2f} clean, which does not beat blind play's {row['blind']:.2f} "
                f"beyond noise. Does it get what it was trained on? It gets --inputs {job.model.env.inputs or 'unit'}. "
                "The choices are unit, for [0, 1] with channels first, and raw, for what the game gives."
            )


def share_out(cells: Iterable[tuple[Cell, Job]], workers: int) -> list[tuple[Cell, Job]]:
    """Turn cells into jobs, each paired with its first cell. Cells that differ only in eps share a job's batches."""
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
    return [(cell, part) for (cell, job), count in pairs for part in _parts(job, count)]


def _slack(job: Job) -> float:
    return _SLACK_WITH_CACHE if job.new_frames < 1 else _SLACK


def _in_order(costs: list[float]) -> list[int]:
    """The quickest few, for a first table. Then the costliest first, so that no worker is left with a long one."""
    rising = sorted(range(len(costs)), key=costs.__getitem__)
    quick = sum(so_far <= _QUICK_SHARE * sum(costs) for so_far in accumulate(sorted(costs)))
    return rising[:quick] + sorted(rising[quick:], key=lambda at: -costs[at])


def _parts(job: Job, wanted: int) -> list[Job]:
    if 1 < len(job.grid) <= wanted:  # different eps share no cached frame
        return [part for eps in job.grid for part in _parts(replace(job, grid=(eps,)), round(wanted / len(job.grid)))]
    has_small_rows = len(describe(job.model.env).obs_shape) == 1 and not job.method.plans
    fewest = _FEWEST_SMALL_ROWS if has_small_rows else _FEWEST_EPISODES
    parts = max(1, min(wanted, len(job.seeds), job.episodes // fewest))
    ends = [part * len(job.seeds) // parts for part in range(parts + 1)]  # neighbours get different places in a batch
    return [replace(job, seeds=job.seeds[start:end]) for start, end in pairwise(ends)]
