"""The leaderboard as one HTML page that needs nothing else."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.leaderboard.checks import FLAGS
from robustbench_rl.leaderboard.sources import Provenance
from robustbench_rl.leaderboard.tables import TEXT_COLUMNS, Row, Table, games, rank_text

_DETAILS = [
    "model", "attack", "eps", "episodes", "distinct", "mean", "95% interval", "IQM", "kept", "AUC", "flip rate", "rank",
    "strongest", "flags",
]  # fmt: skip


def as_html(
    leaderboard: pd.DataFrame,
    tables: Iterable[Table],
    notes: Iterable[str],
    plots: Mapping[str, bytes],
    provenance: Provenance,
) -> str:
    sections = [
        {
            "table": table,
            "details": Table(title, _DETAILS, [_details(row) for row in rows.to_dict("records")]),
            "plot": base64.b64encode(plots.get(title, b"")).decode(),
        }
        for table, (title, rows) in zip(tables, games(leaderboard), strict=True)
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("page.html").render(
        sections=sections, notes=notes, provenance=provenance, text_columns=TEXT_COLUMNS, flags=FLAGS
    )


def _details(row: Row) -> list[str]:
    def shown(name: str, style: Any = ".2f") -> str:
        return "-" if pd.isna(row[name]) else format(row[name], style)

    interval = "-" if pd.isna(row["ci_low"]) else f"{shown('ci_low')} to {shown('ci_high')}"
    return [
        row["model"], row["attack"], format_eps(row["eps"]), shown("episodes", "d"), shown("distinct", ".0f"),
        shown("mean"), interval, shown("iqm"), shown("kept", ".0%"), shown("auc"), shown("flip_rate", ".1%"),
        rank_text(row), row["strongest"], row["flags"],
    ]  # fmt: skip
