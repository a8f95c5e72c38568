"""The outer loop of BCL. It knows models only by name, and can only train and score them.

Given the same scores it makes the same decisions, so a curriculum resumes by running again over
a trainer that remembers its results.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from robustbench_rl.results.noise import beyond_noise
from robustbench_rl.specs.curriculum import Stage, Thresholds

PARENT = "parent"
_TOLERANCE = 1e-9  # a mean that equals its threshold meets it, whatever the rounding


class Phase(NamedTuple):
    number: int
    loss: str
    eps_before: float
    eps: float
    parent: str


class Trainer(Protocol):
    width: int  # how many runs it can train side by side

    def train(self, phase: Phase, runs: Sequence[int]) -> list[str | None]:
        """The name of each run's model, or None where the run diverged."""

    def score(self, requests: Sequence[tuple[str, float]]) -> list[float]:
        """The return of each model at each eps. eps 0 is clean."""


@dataclass(frozen=True)
class Run:
    number: int
    model: str | None = None
    clean: float | None = None
    attacked: float | None = None
    attacked_before: float | None = None
    score: float = float("-inf")
    met: bool = False


@dataclass(frozen=True)
class Outcome:
    phase: Phase
    runs: list[Run]
    winner: Run | None  # None if every run diverged
    skipped: list[float]

    @property
    def met(self) -> bool:
        return self.winner is not None and self.winner.met


@dataclass
class Curriculum:
    stages: Sequence[Stage]
    trainer: Trainer
    thresholds: Thresholds
    start: float = 0
    max_failures: int = 2
    blind: float = -math.inf  # the blind baseline
    blind_error: float = 0.0  # its standard error
    outcomes: list[Outcome] = field(default_factory=list, init=False)
    best: str = field(default=PARENT, init=False)
    best_eps: float = field(default=0, init=False)  # the highest at which `best` was seen to meet the thresholds
    under_standard: float | None = field(default=None, init=False)  # the return of `best` at `best_eps`, at the end

    def run(self) -> Iterator[Outcome]:
        """Run the curriculum, and yield each phase's outcome once `best` has been updated for it."""
        self.needed = self.thresholds.resolve(*self.trainer.score([(PARENT, 0)]))
        for stage in self.stages:
            yield from self._run_stage(stage)

    def _run_stage(self, stage: Stage) -> Iterator[Outcome]:
        current, before = self.best, max(self.start, self.best_eps)
        failures, skipped = 0, list[float]()
        for eps in stage.grid:
            if eps <= before and not stage.direct:
                continue
            if stage.skip and self._holds(current, eps):
                self.best, self.best_eps = current, eps
                before, failures, skipped = eps, 0, [*skipped, eps]
                continue
            outcome = self._run_phase(stage, Phase(len(self.outcomes) + 1, stage.loss, before, eps, current), skipped)
            if outcome.winner and outcome.winner.model and self.beats_blind(outcome.winner.clean or 0):
                current = outcome.winner.model
                if outcome.met:
                    self.best, self.best_eps = current, eps
                elif self._improves_on_best(current, eps):
                    self.best = current
            self.outcomes.append(outcome)
            yield outcome
            before, failures, skipped = eps, 0 if outcome.met else failures + 1, []
            if failures >= self.max_failures:
                return

    def _run_phase(self, stage: Stage, phase: Phase, skipped: list[float]) -> Outcome:
        runs: list[Run] = []
        spare: list[str | None] = []
        # Runs are judged in order, so that the number trained side by side changes no decision.
        while len(runs) < stage.k and not (len(runs) >= stage.k_min and any(run.met for run in runs)):
            number = len(runs) + 1
            if not spare:
                spare = self.trainer.train(phase, range(number, min(number + self.trainer.width, stage.k + 1)))
            runs.append(self._judge(number, spare.pop(0), phase))
        winner = max((run for run in runs if run.model), key=lambda run: (run.met, run.score), default=None)
        return Outcome(phase, runs, winner, skipped)

    def _judge(self, number: int, model: str | None, phase: Phase) -> Run:
        if model is None:
            return Run(number)
        clean, attacked, before = self.trainer.score([(model, eps) for eps in (0, phase.eps, phase.eps_before)])
        return Run(
            number, model, clean, attacked, before, clean + (attacked + before) / 2, self._meets(clean, attacked)
        )

    def _meets(self, clean: float, attacked: float) -> bool:
        thresholds = clean >= self.needed[0] - _TOLERANCE and attacked >= self.needed[1] - _TOLERANCE
        return thresholds and self.beats_blind(clean) and attacked > self.blind

    def succeeded(self, target: float) -> bool:
        return self.best_eps >= target and self.withstands_standard is not False

    @property
    def withstands_standard(self) -> bool | None:
        if self.under_standard is None:
            return None
        (clean,) = self.trainer.score([(self.best, 0)])
        return self._meets(clean, self.under_standard)

    def beats_blind(self, clean: float) -> bool:
        return beyond_noise(clean - self.blind, self.blind_error)

    def _holds(self, model: str, eps: float) -> bool:
        return self._meets(*self.trainer.score([(model, 0), (model, eps)]))

    def _improves_on_best(self, model: str, eps: float) -> bool:
        """Whether a failed phase's winner still does all that the best model does, and more at `eps`."""
        held = max(self.best_eps, self.start)
        clean, theirs, ours = self.trainer.score([(model, 0), (self.best, held), (model, held)])
        if clean < self.needed[0] - _TOLERANCE or ours < min(theirs, self.needed[1]) - _TOLERANCE:
            return False
        theirs, ours = self.trainer.score([(self.best, eps), (model, eps)])
        return ours > theirs
