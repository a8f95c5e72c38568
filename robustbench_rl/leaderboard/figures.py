"""Tables for people, and how a row's figure is written in them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import pandas as pd

from robustbench_rl.leaderboard.standings import Row

EPS_REACHED = "eps reached"
TEXT_COLUMNS = ("model", "group", "name", "attack", "env", "flags", "verdict", "strongest", "command")


class Figure(str):
    """A cell's text, which knows its number and whether that is the best among its peers."""

    value: float
    best: bool

    def __new__(cls, text: str, value: Any = float("nan"), best: bool = False) -> Self:
        figure = super().__new__(cls, text)
        figure.value, figure.best = float("nan") if pd.isna(value) else float(value), best
        return figure


class Table(NamedTuple):
    title: str
    header: list[str]
    body: list[list[str]]


def figure_of(row: Row, best: bool = False) -> Figure:
    if row["kind"] == "rate":
        share = row["certified_rate"]
        text = f"{100 * share if share == 1 else min(100 * share, 99.99):.2f}%"  # 100% only if it is
        return Figure(
            text if pd.isna(row["action_shift"]) else f"{text} (shift {row['action_shift']:.3g})", share, best
        )
    digits = 0 if row["sem"] >= 10 or abs(row["mean"]) >= 1000 else 2
    text = f"{row['mean']:.{digits}f}" + (f" ± {row['sem']:.{digits}f}" if pd.notna(row["sem"]) else "")
    return Figure(f"{text} ({row['kind']})" if row["kind"] in ("estimate", "bound") else text, row["mean"], best)


def number(value: Any, style: str = ".2f", best: bool = False) -> Figure:
    return Figure("-" if pd.isna(value) else format(value, style), value, best)


def interval(row: Row, style: str = ".2f") -> Figure:
    text = "-" if pd.isna(row["ci_low"]) else f"{row['ci_low']:{style}} to {row['ci_high']:{style}}"
    return Figure(text, row["ci_low"])


def with_eps_reached(table: Table, reached: Sequence[float]) -> Table:
    """If any line's agent fell short in its training, a column before the flags says which eps it reached."""
    if all(map(pd.isna, reached)):
        return table
    at = len(table.header) - (table.header[-1] == "flags")
    body = [[*line[:at], number(eps, ".3g"), *line[at:]] for line, eps in zip(table.body, reached, strict=True)]
    return Table(table.title, [*table.header[:at], EPS_REACHED, *table.header[at:]], body)


def rank_of(row: Row) -> Figure:
    low, high = row["rank_low"], row["rank_high"]
    return Figure(str(low) if low == high else f"{low}-{high}", row["rank"])
