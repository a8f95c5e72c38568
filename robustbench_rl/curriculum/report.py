"""What a curriculum leaves for people to read: a table of runs and a plot."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from robustbench_rl.curriculum.loop import PARENT, Curriculum, Outcome, Run
from robustbench_rl.curriculum.plan import CurriculumPlan
from robustbench_rl.curriculum.trainer import run_name
from robustbench_rl.files import write_atomically
from robustbench_rl.results.csv_files import write_table
from robustbench_rl.specs.command_lines import check_command

RUN_COLUMNS = [
    "phase", "run", "loss", "eps_before", "eps", "skipped", "parent", "folder", "clean", "attacked",
    "attacked_before", "score", "met", "decision", "phase_result",
]  # fmt: skip


def headline(outcome: Outcome) -> str:
    phase, winner = outcome.phase, outcome.winner
    title = f"Phase {phase.number} ({phase.loss}, eps {phase.eps:g}) {'passed' if outcome.met else 'FAILED'}"
    skipped = f" Skipped eps {', '.join(f'{eps:g}' for eps in outcome.skipped)} before it." if outcome.skipped else ""
    if winner is None:
        return f"{title}: every run diverged.{skipped}"
    scores = f"clean {winner.clean:.2f}, attacked {winner.attacked:.2f}"
    return f"{title}: run {winner.number} of {len(outcome.runs)} kept, {scores}.{skipped}"


def conclusion(curriculum: Curriculum, plan: CurriculumPlan) -> str:
    target, folder, eps = plan.recipe.target, plan.folder, curriculum.best_eps
    phases, failed = len(curriculum.outcomes), sum(not outcome.met for outcome in curriculum.outcomes)
    scored_under = " and ".join(method.label for method in plan.methods)
    if not eps:
        found = "No phase met them."
    elif curriculum.under_standard is None:
        found = f"Its runs passed under {scored_under} up to eps {eps:g}. It was not played under standard."
    else:
        found = (
            f"Under standard at eps {eps:g} it scores {curriculum.under_standard:.2f} on the selection seeds, "
            f"and the threshold is {curriculum.needed[1]:.2f}."
        )
    if not curriculum.succeeded(target):
        verdict = f"The curriculum FAILED to meet the thresholds at eps {target:g}. {found}"
    else:
        verdict = f"It meets the thresholds at eps {target:g}. {found}" if curriculum.withstands_standard else found
    parent, best = curriculum.trainer.score([(PARENT, 0), (curriculum.best, 0)])
    return (
        f"{phases} phases trained, {failed} failed. The best model is {curriculum.best}, saved in {folder}.\n"
        f"Its clean return is {best:.2f}, its parent's {parent:.2f} and blind play's {curriculum.blind:.2f}.\n"
        f"{verdict}\nTo check it: {check_command(folder, target, plan.parent.env.eps_unit, plan.threat.label)}"
    )


def _rows(outcome: Outcome, folder: Path) -> Iterator[dict[str, Any]]:
    phase = outcome.phase
    shared = {
        "phase": phase.number,
        "loss": phase.loss,
        "eps_before": phase.eps_before,
        "eps": phase.eps,
        "parent": phase.parent,
    }
    shared |= {
        "skipped": " ".join(f"{eps:g}" for eps in outcome.skipped),
        "phase_result": "passed" if outcome.met else "failed",
    }
    decisions = [
        (run, "kept" if run is outcome.winner else "dropped" if run.model else "diverged") for run in outcome.runs
    ]
    while (folder / run_name(phase.number, len(decisions) + 1)).exists():
        decisions.append((Run(len(decisions) + 1), "not needed"))  # trained beside a run that proved enough
    for run, decision in decisions:
        scores = (
            {key: getattr(run, key) for key in ("clean", "attacked", "attacked_before", "score", "met")}
            if run.model
            else {}
        )
        yield shared | scores | {"run": run.number, "folder": run_name(phase.number, run.number), "decision": decision}


def write_runs(folder: Path, curriculum: Curriculum) -> None:
    rows = [row for outcome in curriculum.outcomes for row in _rows(outcome, folder)]
    write_table(folder / "runs.csv", pd.DataFrame(rows, columns=RUN_COLUMNS))


def write_plot(folder: Path, curriculum: Curriculum, scores: Mapping[str, Mapping[str, float]]) -> None:
    """Return against eps for the parent and each phase's winner, at every eps at which it was scored."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    lines: list[tuple[str, str, dict[str, Any]]] = [(PARENT, "parent", {"color": "black"})]
    for outcome in curriculum.outcomes:
        if outcome.winner and outcome.winner.model:
            phase = outcome.phase
            label = f"{phase.number}: {phase.loss} at {phase.eps:g}" + ("" if outcome.met else " (failed)")
            colour = colormaps["viridis"](0.9 * phase.number / len(curriculum.outcomes))
            lines.append((outcome.winner.model, label, {"color": colour, "linestyle": "-" if outcome.met else "--"}))
    for model, label, style in lines:
        points = sorted((float(eps), value) for eps, value in scores[model].items())
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=label, **style)
    axes.axhline(curriculum.needed[1], color="grey", linestyle=":", label="threshold")
    axes.set(xlabel="eps", ylabel="return on the selection seeds")
    figure.legend(loc="outside right upper", fontsize="small", ncols=1 + len(lines) // 22)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    write_atomically(folder / "curriculum.png", image.getvalue())
