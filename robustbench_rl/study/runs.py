"""The jobs of a study. Each keeps its folder, and a failure in it stays there."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustbench_rl.api import plan_evaluation
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.evaluation.execute import execute
from robustbench_rl.specs.stored import read_json, write_json
from robustbench_rl.training_api import run_curriculum, train
from robustbench_rl.user_code.imports import describe_exception

RECORD, MODEL, RESULTS = "study-run.json", "model", "results"
Values = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One parent, or one method from one parent. Calling it does what is left to do."""

    title: str
    folder: Path
    parent: "Run | None"
    training: Values | None  # the arguments of `train` or `run_curriculum`; None for the parent as it is
    identity: Values  # all that decides its weights
    name: str = ""  # of its model in the tables
    evaluation: Values | None = None
    working_folder: Path = Path()  # where the study's own file names lead from

    @property
    def model_folder(self) -> Path:
        return self.parent.model_folder if self.parent and self.training is None else self.folder / MODEL

    @property
    def record(self) -> Values:
        return read_json("study run", self.folder / RECORD) or {}

    @property
    def failure(self) -> str | None:
        return self.record.get("failure")

    @property
    def is_done(self) -> bool:
        record = self.record
        return bool(record.get("finished")) and record["evaluation"] == self._asked

    @property
    def _asked(self) -> Values:
        """The evaluation, without the machine that plays it."""
        return {key: value for key, value in (self.evaluation or {}).items() if key not in ("device", "workers")}

    def note(self, finished: bool = False, failure: str | None = None) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        record = {"identity": self.identity, "evaluation": self._asked, "finished": finished, "failure": failure}
        write_json("study run", self.folder / RECORD, record)

    def __call__(self) -> Iterator[None]:
        if not self.folder.parents[2].is_dir():
            raise UsageError(f"The workers cannot see {self.folder.parents[2]}. Put --out on a disk that they share.")
        if self.failure and self.record["identity"] != self.identity:  # it has been mended since
            shutil.rmtree(self.folder)
        self.note()
        try:
            with chdir(self.working_folder), _quietly():
                self._work()
        except (UsageError, RunError) as error:
            self.note(failure=str(error))
        except Exception as error:
            self.note(failure=f"It stopped{describe_exception(error)}")
        else:
            self.note(finished=True)
        yield

    def _work(self) -> None:
        source = self.parent.model_folder if self.parent else None
        if self.training is not None:
            (run_curriculum if "variant" in self.training else train)(source, out=self.model_folder, **self.training)
        if self.evaluation is not None:
            plan = plan_evaluation(f"{self.name}={self.model_folder}", self.folder / RESULTS, **self.evaluation)
            execute(plan, self.folder / RESULTS, show_progress=False, report=False)


@contextmanager
def _quietly() -> Iterator[None]:
    """Its card and the tables hold a run's verdict. Dozens of them at once would bury the progress."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
