"""The training stage of attacks that have one, kept in the output folder so that it resumes."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from robustbench_rl.devices import repeatable
from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.play.jobs import Job, Learned
from robustbench_rl.results.schema import Cell, model_key
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.stored import read_stored_tensors, write_stored_tensors
from robustbench_rl.workers.pool import Pool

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
    """Where a cell's learnt attack is kept. The name is a hash of all that its training depends on."""
    identity, fingerprints = plan.manifest.identity, plan.manifest.fingerprints
    code = sorted(each.get("code", "") for of, each in fingerprints.items() if of.covers(cell))
    parts = [cell[:-1] if cell.threat == LINF else cell, code, identity["envs"][cell.env]]
    parts += [identity["attacks"][cell.attack], identity["models"][model_key(cell.model, cell.env)]]
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    return folder / FOLDER / f"{digest[:16]}.safetensors"


def _read(path: Path) -> tuple[Learned, bool]:
    if not path.exists():
        return {}, False
    learned, metadata = read_stored_tensors("learned", path, "Delete it to train that attack again.")
    return learned, metadata.get("finished") == "True"


def _write(path: Path, cell: Cell, learned: Learned, finished: bool) -> None:
    path.parent.mkdir(exist_ok=True)
    write_stored_tensors("learned", path, learned, {"finished": finished, **cell._asdict()})
