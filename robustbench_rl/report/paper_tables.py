"""What an author pastes into a paper: methods against eps, as a table for each game and attack."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.report.formats import Figure, Table, with_eps_reached
from robustbench_rl.results.schema import CLEAN, GROUPS, SEPARATOR
from robustbench_rl.results.standings import Row, games, is_single_attack
from robustbench_rl.specs.attacks import suites

AIDS = "trained with"
PAPER_NOTES = (
    "Each figure is the mean return over a method's training runs, with a 95% interval over runs and episodes.",
    f"{AIDS}: which of the anchor, the pacing and the guard were on. They are no part of any paper's defence.",
)


class Comparison(NamedTuple):
    """The methods of one game, under one attack."""

    title: str
    attack: str
    curves: dict[str, list[Row]]  # each method's rows by rising eps, from the clean one


def comparisons(leaderboard: pd.DataFrame) -> Iterator[Comparison]:
    """One for each suite, and for each attack that is in none. Methods come in the order in which they were named."""
    if not (groups := leaderboard.attrs.get(GROUPS)):
        return
    for title, frame in games(pd.DataFrame(groups)):
        rows, names = frame.sort_values("eps", kind="stable").to_dict("records"), frame["group"].unique()
        members = {name for row in rows if row["attack"] in suites() for name in row["attacks"].split(SEPARATOR)}
        attacks = {name for name in frame["attack"] if is_single_attack(name) or name in suites()}
        for attack in sorted(attacks - members) or [CLEAN]:
            curves = {
                name: [r for r in rows if r["group"] == name and r["attack"] in (CLEAN, attack)] for name in names
            }
            yield Comparison(title, attack, curves)


def paper_tables(leaderboard: pd.DataFrame) -> list[Table]:
    return list(map(_table, comparisons(leaderboard)))


def _table(comparison: Comparison) -> Table:
    curves = comparison.curves
    grid = sorted({row["eps"] for own in curves.values() for row in own})
    columns = [
        _column([next((row for row in own if row["eps"] == eps), None) for own in curves.values()]) for eps in grid
    ]
    header = ["method", "runs", *(f"eps {format_eps(eps)}" if eps else "clean" for eps in grid), AIDS]
    body = [
        [name, Figure(str(own[0]["runs"]), own[0]["runs"]), *figures, own[0]["aids"] or "-"]
        for (name, own), *figures in zip(curves.items(), *columns, strict=True)
    ]
    under = "" if comparison.attack == CLEAN else f", under {comparison.attack}"
    table = Table(f"Methods on {comparison.title}{under}", header, body)
    return with_eps_reached(table, [own[0]["eps_reached"] for own in curves.values()])


def _column(rows: Sequence[Row | None]) -> list[Figure]:
    """The best is marked only if all figures are of the same attacks on the same seeds, and not all are equal."""
    scored = [row for row in rows if row and not row["failed"]]
    means = {row["mean"] for row in scored}
    best = max(means) if len(means) > 1 and len({(row["cohort"], row["seeds"]) for row in scored}) == 1 else None
    digits = 0 if max(map(abs, means), default=0) >= 100 else 2
    return [_cell(row, best, digits) for row in rows]


def _cell(row: Row | None, best: float | None, digits: int) -> Figure:
    if row is None:
        return Figure("-")
    if row["failed"]:
        return Figure(f"failed ({row['failed']} of {row['runs']} runs)")
    ends = f" ({row['ci_low']:.{digits}f} to {row['ci_high']:.{digits}f})" if pd.notna(row["ci_low"]) else ""
    return Figure(f"{row['mean']:.{digits}f}{ends}", row["mean"], row["mean"] == best)
