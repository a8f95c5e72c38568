"""Running a study on workers, and writing its tables."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from robustbench_rl.devices import choose_device
from robustbench_rl.errors import RunError
from robustbench_rl.evaluation.progress import redraw_seconds
from robustbench_rl.files import claim_folder
from robustbench_rl.report.files import start_merged, write_merged_files
from robustbench_rl.results.merging import merge
from robustbench_rl.results.methods import with_groups
from robustbench_rl.results.schema import FAILURES
from robustbench_rl.results.sources import MERGED_MANIFEST, read_results
from robustbench_rl.specs.evaluation import Hardware
from robustbench_rl.specs.study import read_study
from robustbench_rl.study.estimate import describe_study
from robustbench_rl.study.plan import StudyPlan, plan_study
from robustbench_rl.study.runs import RESULTS, Run
from robustbench_rl.workers.local import open_pool
from robustbench_rl.workers.pool import WorkersKeepDying

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


def run_study(study: Location, *, out: Location, progress: bool = False, **settings: Any) -> pd.DataFrame:
    """Train, harden and evaluate every method of a study's file, from every seed on every game.

    The same call resumes in `out`. It returns the leaderboard, as `merge_results` does with each method as a group.
    `attrs["failures"]` says which runs failed, and why. `settings` are `device`, `workers` and `cluster`.
    """
    machine, folder = Hardware.parse(settings, "Settings"), Path(out)
    plan = plan_study(read_study(os.fspath(study)), folder / "runs", _device(machine))
    with claim_folder(folder, MERGED_MANIFEST):
        start_merged(folder)
        (folder / "runs").mkdir(exist_ok=True)
        _complete(plan.parents, "Parents", machine, progress)
        for run in (cell.run for cell in plan.cells):
            if run.parent and run.parent.failure:
                run.note(failure=f"Its parent failed: {run.parent.failure}")
        _complete(
            [cell.run for cell in plan.cells if cell.run.parent and cell.run.parent.is_done],
            "Methods",
            machine,
            progress,
        )
        return _write_tables(plan, folder)


def time_study(study: Location, out: Location | None, **settings: Any) -> str:
    machine = Hardware.parse(settings, "Settings")
    return describe_study(
        plan_study(read_study(os.fspath(study)), Path(out or os.devnull) / "runs", _device(machine)), machine
    )


def _device(machine: Hardware) -> str:
    return str(choose_device(machine.device, elsewhere=bool(machine.cluster)))


def _complete(runs: Sequence[Run], title: str, machine: Hardware, progress: bool) -> None:
    """A run that failed before is tried again. One that keeps killing its worker fails, and the others go on."""
    left, device = [run for run in runs if not run.is_done], choose_device(machine.device, bool(machine.cluster))
    hidden = not (progress and left)
    with tqdm(
        desc=title, total=len(left), unit=" runs", mininterval=redraw_seconds(), smoothing=0, disable=hidden
    ) as bar:
        while jobs := list(left):
            try:
                with open_pool(device, machine.workers, machine.cluster) as pool:
                    for index, _ in pool.run(jobs):
                        if jobs[index] in left:
                            left.remove(jobs[index])
                            bar.update()
            except WorkersKeepDying as error:
                jobs[error.job].note(failure="Its process kept dying, perhaps for lack of memory.")
                left.remove(jobs[error.job])
                bar.update()


def _write_tables(plan: StudyPlan, folder: Path) -> pd.DataFrame:
    failed = [cell for cell in plan.cells if cell.run.failure]
    failures = [f"FAILED: {cell.run.title}. {cell.run.failure}" for cell in failed]
    parts = []
    for cell in plan.cells:
        if not cell.run.failure:
            rows = (part := read_results(cell.run.folder / RESULTS)).episodes
            asked = rows["eps"].isin([0, *plan.grids[cell.env]]) & (rows["episode"] < plan.study.episodes)
            parts.append(part._replace(episodes=rows[asked]))
    if not parts:
        raise RunError(f"Every run of the study failed. {failures[0].removeprefix('FAILED: ')}")
    results = merge(parts)
    results = results._replace(provenance=results.provenance.model_copy(update={"remarks": failures}))
    group_of = {cell.run.name: cell.method for cell in plan.cells}
    leaderboard = with_groups(
        results, results.leaderboard(), group_of, Counter((cell.env, cell.method) for cell in failed), {}
    )
    leaderboard.attrs[FAILURES] = failures
    write_merged_files(folder, results, leaderboard)
    for failure in failures:
        log.warning(failure)
    return leaderboard
