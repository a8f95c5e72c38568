"""The one training loop: advance a learner, log, evaluate now and then, and checkpoint."""

import copy
import statistics
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.training.checkpoint import Checkpoint
from robustbench_rl.training.curves import CurveFiles, CurveRow
from robustbench_rl.training.hardening.guard import Guard
from robustbench_rl.training.learner import Learner

CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT_SECONDS = 20.0
REPORT_SECONDS = 10.0


def run_learner(
    learner: Learner[Any],
    guard: Guard | None,
    checkpoint: Checkpoint,
    folder: Path,
    curves: CurveFiles,
    score: Callable[[CardNetwork], float],
) -> Generator[CurveRow]:
    """Train to the step budget, yielding each new row of the learning curve, and others where those are far apart."""
    settings, progress = learner.settings, checkpoint.progress
    saved_at = reported_at = time.monotonic()
    started = saved_at - progress.seconds

    def finished() -> bool:
        return learner.steps >= settings.steps or (guard is not None and guard.gave_up)

    def save() -> None:
        curves.write(progress.curve)
        checkpoint.write(folder / CHECKPOINT_FILE, learner)

    try:
        while not finished():
            before, milestone, every = learner.steps, learner.milestone(), settings.eval_every
            evaluated = None
            if guard:
                evaluated = guard.advance()
            else:
                learner.advance()
            if every and (finished() or learner.steps // every > before // every):
                evaluated = score(learner.network)
                if progress.best_return is None or evaluated >= progress.best_return:
                    progress.best_return, progress.best_steps = evaluated, learner.steps
                    checkpoint.best = copy.deepcopy(learner.network.state_dict())
            progress.seconds = time.monotonic() - started
            log = finished() or evaluated is not None or learner.milestone() != milestone
            if log:
                progress.curve.append(_curve_row(learner, progress.seconds, evaluated))
                learner.losses.clear()
            if finished() or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                save()
                saved_at = time.monotonic()
            if log or time.monotonic() - reported_at > REPORT_SECONDS:
                yield progress.curve[-1] if log else _curve_row(learner, progress.seconds, None)
                reported_at = time.monotonic()
    except (KeyboardInterrupt, GeneratorExit):
        if not finished():  # else it is saved, or its last evaluation was cut short and must be made again
            save()
        raise


def _curve_row(learner: Learner[Any], seconds: float, evaluated: float | None) -> CurveRow:
    losses, returns = learner.losses, learner.envs.recent_returns
    return {
        "step": learner.steps,
        "episodes": learner.envs.episodes,
        "return": round(statistics.fmean(returns), 4) if returns else None,
        "eval_return": evaluated,
        "loss": float(f"{statistics.fmean(losses):.4g}") if losses else None,
        "eps": float(f"{learner.eps_reached:.5g}"),
        "seconds": round(seconds, 1),
        **learner.curve_columns(),
    }
