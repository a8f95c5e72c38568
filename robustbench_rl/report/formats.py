"""Tables for people: how a figure is written, and a table as text, Markdown or LaTeX. Every name stays text."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import pandas as pd

from robustbench_rl.results.smoothing import CONFIDENCE
from robustbench_rl.results.standings import Row

EPS_REACHED = "eps reached"
TEXT_COLUMNS = (
    "model", "group", "name", "attack", "env", "flags", "verdict", "strongest", "command", "threat", "eps in", "method",
    "trained with",
)  # fmt: skip
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "†": r"$\dagger$"}
_LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}
_TO_LATEX = str.maketrans(_LATEX)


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
    if row["kind"] == "estimate" and pd.notna(row["lower_bound"]):
        text += f" (estimate; at least {row['lower_bound']:.{digits}f})"
    elif row["kind"] in ("estimate", "bound"):
        text += f" ({row['kind']})"
    elif row["kind"] == "smoothed":
        text += f" (bound at {CONFIDENCE:.0%})"
    return Figure(text, row["mean"], best)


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
    return Figure(str(low) if low == high else f"{low}-{high}", low + (1 - low / high))  # it sorts as it reads


def _aligned(table: Table, escape: Callable[[str], str] = str) -> list[list[str]]:
    """The header and the body, padded: names to the left, figures to the right."""
    rows = [list(map(escape, row)) for row in (table.header, *table.body)]
    pads = [str.ljust if name in TEXT_COLUMNS else str.rjust for name in table.header]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in rows]


def with_best_starred(table: Table) -> Table:
    """For a terminal, which has no bold."""
    return table._replace(body=[["* " * getattr(cell, "best", False) + cell for cell in line] for line in table.body])


def as_text(tables: Iterable[Table], notes: Iterable[str]) -> str:
    blocks = ["\n".join([t.title, *(f"  {'   '.join(row)}".rstrip() for row in _aligned(t))]) for t in tables]
    return "\n\n".join([*blocks, "\n".join(notes)])


def _markdown(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text)


def _markdown_cell(text: str) -> str:
    return f"**{_markdown(text)}**" if getattr(text, "best", False) else _markdown(text)


def as_markdown(tables: Iterable[Table], notes: Iterable[str]) -> str:
    blocks = ["# Leaderboard"]
    for table in tables:
        header, *body = _aligned(table, _markdown_cell)
        rule = ["-" * (len(cell) - 1) + ("-" if cell.strip() in TEXT_COLUMNS else ":") for cell in header]
        blocks += [f"## {_markdown(table.title)}", "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))]
    return "\n\n".join([*blocks, *map(_markdown, notes)]) + "\n"


def _latex(text: str) -> str:
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text.translate(_TO_LATEX))


def _latex_cell(text: str) -> str:
    """The best figure among its peers is bold."""
    return rf"{{\boldmath\textbf{{{_latex(text)}}}}}" if getattr(text, "best", False) else _latex(text)


def as_latex(tables: Iterable[Table], notes: Iterable[str]) -> str:
    blocks = ["% Needs \\usepackage{booktabs}."]
    for table in tables:
        header, *body = (" & ".join(row) + r" \\" for row in _aligned(table, _latex_cell))
        layout = "".join("l" if name in TEXT_COLUMNS else "r" for name in table.header)
        opening = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(table.title)}}}",
            rf"\begin{{tabular}}{{{layout}}}",
        ]
        rules = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
        blocks.append("\n".join([*opening, *rules, r"\end{tabular}", r"\end{table}"]))
    return "\n\n".join([*blocks, *map(_latex, notes)]) + "\n"
