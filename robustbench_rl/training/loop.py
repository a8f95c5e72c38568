"""The one training loop: advance a learner, log, evaluate now and then, and checkpoint."""

import copy
import csv
import io
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from robustbench_rl.files import write_atomically
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.training import schedules
from robustbench_rl.training.checkpoint import Checkpoint
from robustbench_rl.training.learner import Learner

CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT_SECONDS = 20.0
REPORT_SECONDS = 10.0

CurveRow = dict[str, Any]


def run_learner(
    learner: Learner[Any], checkpoint: Checkpoint, folder: Path, score: Callable[[CardNetwork], float]
) -> Iterator[CurveRow]:
    """Train to the step budget, yielding each new row of the learning curve, and others where those are far apart."""
    settings, progress = learner.settings, checkpoint.progress
    saved_at = reported_at = time.monotonic()
    started = saved_at - progress.seconds
    while learner.steps < settings.steps:
        before, milestone = learner.steps, learner.milestone()
        learner.advance()
        finished = learner.steps >= settings.steps
        evaluated = None
        if settings.eval_every and (finished or learner.steps // settings.eval_every > before // settings.eval_every):
            evaluated = score(learner.network)
            if progress.best_return is None or evaluated >= progress.best_return:
                progress.best_return, progress.best_steps = evaluated, learner.steps
                checkpoint.best = copy.deepcopy(learner.network.state_dict())
        progress.seconds = time.monotonic() - started
        log = finished or evaluated is not None or learner.milestone() != milestone
        if log:
            progress.curve.append(_curve_row(learner, progress.seconds, evaluated))
            learner.losses.clear()
        if finished or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            write_atomically(folder / "curve.csv", _as_csv(progress.curve))
            checkpoint.write(folder / CHECKPOINT_FILE, learner)
            saved_at = time.monotonic()
        if log or time.monotonic() - reported_at > REPORT_SECONDS:
            yield progress.curve[-1] if log else _curve_row(learner, progress.seconds, None)
            reported_at = time.monotonic()


def _curve_row(learner: Learner[Any], seconds: float, evaluated: float | None) -> CurveRow:
    losses, returns = learner.losses, learner.games.recent_returns
    return {
        "step": learner.steps,
        "episodes": learner.games.episodes,
        "return": round(statistics.fmean(returns), 4) if returns else None,
        "eval_return": evaluated,
        "loss": float(f"{statistics.fmean(losses):.4g}") if losses else None,
        "eps": round(schedules.eps_at(learner.settings, learner.steps), 4),
        "seconds": round(seconds, 1),
        **learner.curve_columns(),
    }


def _as_csv(rows: list[CurveRow]) -> str:
    text = io.StringIO()
    if rows:
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return text.getvalue()
