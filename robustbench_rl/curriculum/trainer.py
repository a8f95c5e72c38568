"""Training and scoring for the outer loop, on workers, with every result kept on disk."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from tqdm import tqdm

from robustbench_rl.curriculum.loop import PARENT, Phase
from robustbench_rl.curriculum.plan import CurriculumPlan
from robustbench_rl.eps import format_eps
from robustbench_rl.errors import DivergedError
from robustbench_rl.evaluation.progress import redraw_seconds
from robustbench_rl.evaluation.selection import selection_score, standard_score
from robustbench_rl.files import write_atomically
from robustbench_rl.play.jobs import Method
from robustbench_rl.specs.stored import read_json, write_json
from robustbench_rl.threats.registry import NamedThreat
from robustbench_rl.training.loop import CHECKPOINT_FILE
from robustbench_rl.training.parents import trained_model
from robustbench_rl.training.run import TrainingRun
from robustbench_rl.workers.pool import Pool
from robustbench_rl.zoo.model import Model

DIVERGED_FILE = "diverged.txt"


@dataclass(frozen=True)
class _Train:
    run: TrainingRun

    def __call__(self) -> Iterator[int]:
        try:
            with closing(self.run()) as rows:
                yield from (row["step"] for row in rows)
        except DivergedError as error:
            write_atomically(self.run.folder / DIVERGED_FILE, f"{error}\n")
        (self.run.folder / CHECKPOINT_FILE).unlink(missing_ok=True)


@dataclass(frozen=True)
class _Score:
    model: Model
    eps: float
    methods: Sequence[Method]
    seeds: Sequence[int]
    device: torch.device

    def __call__(self) -> Iterator[float]:
        methods = self.methods if self.eps else self.methods[:1]
        yield min(selection_score(self.model, self.seeds, self.device, method, self.eps) for method in methods)


def _standard_score(
    model: Model, seeds: Sequence[int], device: torch.device, eps: float, threat: NamedThreat
) -> Iterator[float]:
    yield standard_score(model, seeds, device, eps, threat)


def run_name(phase: int, run: int) -> str:
    return f"phase-{phase:02}/run-{run}"


class FolderTrainer:
    """A model's name is the path of its training run within the curriculum's folder."""

    def __init__(self, plan: CurriculumPlan, workers: Pool, show_progress: bool) -> None:
        self._plan, self._folder = plan, plan.folder
        self._workers, self._show_progress = workers, show_progress
        self.width = workers.count
        stored = read_json("scores", plan.folder / "scores.json")
        self.scores: dict[str, dict[str, float]] = stored["returns"] if stored else {}  # by model, then eps
        self._under_standard: dict[str, dict[str, float]] = stored.get("standard", {}) if stored else {}

    def model(self, name: str) -> Model:
        parent = self._plan.parent
        return parent if name == PARENT else trained_model(self._folder / name, parent.env, parent, name)

    def _finished(self, name: str) -> bool:
        return any((self._folder / name / file).exists() for file in ("model.toml", DIVERGED_FILE))

    def train(self, phase: Phase, runs: Sequence[int]) -> list[str | None]:
        names = [run_name(phase.number, run) for run in runs]
        if self._finished(names[0]):
            names = names[:1]  # it may be enough, and then the others need never be trained
        else:
            self._train(phase, {run: name for run, name in zip(runs, names, strict=True) if not self._finished(name)})
        return [None if (self._folder / name / DIVERGED_FILE).exists() else name for name in names]

    def _train(self, phase: Phase, names: dict[int, str]) -> None:
        plan, parent = self._plan, self.model(phase.parent)
        jobs = [_Train(plan.training_run(plan.settings(phase, run), parent, name)) for run, name in names.items()]
        steps, total = [0] * len(jobs), sum(job.run.settings.steps for job in jobs)
        title, interval = f"Phase {phase.number}, eps {phase.eps:g}", redraw_seconds()
        with tqdm(
            desc=title, total=total, unit=" steps", leave=False, mininterval=interval, disable=not self._show_progress
        ) as bar:
            for index, step in self._workers.run(jobs):
                steps[index] = step
                bar.update(min(sum(steps), total) - bar.n)

    def score(self, requests: Sequence[tuple[str, float]]) -> list[float]:
        wanted = [
            (name, eps) for name, eps in dict.fromkeys(requests) if format_eps(eps) not in self.scores.get(name, {})
        ]
        wanted.sort(key=lambda request: -request[1])  # the clean run is the quickest
        plan = self._plan
        jobs = [_Score(self.model(name), eps, plan.methods, plan.seeds, plan.device) for name, eps in wanted]
        for index, value in self._workers.run(jobs):
            name, eps = wanted[index]
            self.scores.setdefault(name, {})[format_eps(eps)] = value
            self._save_scores()
        return [self.scores[name][format_eps(eps)] for name, eps in requests]

    def score_under_standard(self, name: str, eps: float) -> float:
        known = self._under_standard.setdefault(name, {})
        if format_eps(eps) not in known:
            job = partial(
                _standard_score, self.model(name), self._plan.seeds, self._plan.device, eps, self._plan.threat
            )
            for _, value in self._workers.run([job]):
                known[format_eps(eps)] = value
            self._save_scores()
        return known[format_eps(eps)]

    def _save_scores(self) -> None:
        scores = {"returns": self.scores, "standard": self._under_standard}
        write_json("scores", self._folder / "scores.json", scores)
