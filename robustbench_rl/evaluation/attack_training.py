"""The training stage of attacks that have one, kept in the output folder so that it resumes."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
from tqdm import tqdm

from robustbench_rl.devices import repeatable
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.jobs import Job, Learned
from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.files import write_atomically
from robustbench_rl.leaderboard.columns import Cell, model_key
from robustbench_rl.schema import check_format
from robustbench_rl.workers.pool import Pool
from robustbench_rl.zoo.saving import serialise

LEARNED_FORMAT = 1
FOLDER = "attacks"


@dataclass(frozen=True)
class _Training:
    job: Job

    def __call__(self) -> Iterator[tuple[Learned, bool]]:
        """What is learnt so far, and whether that is all."""
        learned = self.job.learned or {}
        with repeatable():
            for learned in self.job.method.train(self.job):
                yield learned, False
        yield learned, True


def with_trained_attacks(
    jobs: Mapping[Cell, Job], plan: EvaluationPlan, folder: Path, pool: Pool, show_progress: bool
) -> dict[Cell, Job]:
    jobs, unfinished = dict(jobs), []
    for cell, job in jobs.items():
        learned, finished = _read(_path(folder, cell, plan))
        jobs[cell] = replace(job, learned=learned)
        if not finished:
            unfinished.append(cell)
    hidden = not (show_progress and unfinished)
    # A smoothed estimate would take the time since the last redraw for that of a whole training.
    with tqdm(desc="Training attacks", total=len(unfinished), smoothing=0, disable=hidden) as bar:
        for index, (learned, finished) in pool.run([_Training(jobs[cell]) for cell in unfinished]):
            cell = unfinished[index]
            jobs[cell] = replace(jobs[cell], learned=learned)
            _write(_path(folder, cell, plan), cell, learned, finished)
            bar.update(finished)
    return jobs


def _path(folder: Path, cell: Cell, plan: EvaluationPlan) -> Path:
    """Named for all that the training depends on, so that a changed model or attack never finds it."""
    identity, code = (
        plan.identity,
        sorted(each.get("code", "") for of, each in plan.fingerprints.items() if of.covers(cell)),
    )
    parts: list[Any] = [cell, code, identity["envs"][cell.env], identity["attacks"][cell.attack]]
    parts.append(identity["models"][model_key(cell.model, cell.env)])
    return (
        folder / FOLDER / f"{hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]}.safetensors"
    )


def _read(path: Path) -> tuple[Learned, bool]:
    if not path.exists():
        return {}, False
    try:
        with safetensors.safe_open(path, "pt") as file:
            check_format(int(file.metadata()["format"]), LEARNED_FORMAT, path)
            learned = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  (not a dict)
            return learned, file.metadata()["finished"] == "True"
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it to train that attack again.") from None


def _write(path: Path, cell: Cell, learned: Learned, finished: bool) -> None:
    path.parent.mkdir(exist_ok=True)
    metadata = {"format": LEARNED_FORMAT, "finished": finished, **cell._asdict()}
    write_atomically(path, serialise(learned, {key: str(value) for key, value in metadata.items()}))
