"""The one training loop: advance a learner, log its curve, evaluate it now and then, and checkpoint."""

import copy
import csv
import io
import statistics
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from robustbench_rl import seeds
from robustbench_rl.agents.policy import ExploringPolicy
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.selection import selection_episodes
from robustbench_rl.files import write_atomically
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.specs.training import Settings
from robustbench_rl.training.checkpoint import Checkpoint
from robustbench_rl.training.hardening.guard import Guard
from robustbench_rl.training.learner import Learner
from robustbench_rl.zoo.model import Model

CurveRow = dict[str, Any]
CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT_SECONDS = 20.0
REPORT_SECONDS = 10.0


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise UsageError("--tensorboard needs that extra. In the robustbench-rl folder: pip install '.[tensorboard]'")


class CurveFiles:
    def __init__(self, folder: Path, tensorboard: bool) -> None:
        self._folder, self._events, self._logged = folder, None, 0
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # A resumed run logs its whole curve again, and TensorBoard drops what the earlier files hold.
            self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=0)

    def write(self, rows: list[CurveRow]) -> None:
        text = io.StringIO()
        if rows:
            writer = csv.DictWriter(text, list(rows[-1]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        write_atomically(self._folder / "curve.csv", text.getvalue())
        if self._events:
            for row in rows[self._logged :]:
                for name, value in row.items():
                    if name != "step" and isinstance(value, int | float):
                        self._events.add_scalar(name, value, row["step"])
            self._logged = len(rows)
            self._events.flush()

    def close(self) -> None:
        if self._events:
            self._events.close()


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


def periodic_score(model: Model, settings: Settings, device: torch.device) -> float:
    """The mean true return on the selection seeds.

    With `eval_steps`, as PFRL does it: episodes follow each other, and the one that overruns the budget
    is dropped unless it is the first. They are played in batches, but counted in the order of their seeds.
    """
    if settings.eval_explore:
        model = replace(model, policy=ExploringPolicy(model.policy, settings.eval_explore))
    returns, left = list[float](), settings.eval_steps or 0
    while batch := seeds.SELECTION[len(returns) : len(returns) + settings.eval_episodes]:
        for episode in selection_episodes(model, batch, device, max_steps=settings.max_steps):
            left -= episode.length
            if settings.eval_steps and left < 0:
                return statistics.fmean(returns or [episode.total])
            returns.append(episode.total)
        if not settings.eval_steps:
            break
    return statistics.fmean(returns)
