"""One summary for each agent: under each threat, the eps at which it breaks."""

import math
from collections.abc import Iterator

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.report.formats import Figure, Table, figure_of
from robustbench_rl.results.breaking import CLOSE, brackets
from robustbench_rl.results.schema import WORST, unit_in_words
from robustbench_rl.results.standings import Row

BREAKS_AT = "breaks at"
BREAKS_NOTE = (
    f"{BREAKS_AT}: the least eps at which the agent loses half its lead over blind play, under the attacks that were "
    f"run. --eps auto finds it to within {CLOSE - 1:.0%}. Other runs tell only between which values it lies."
)
_HEADER = ["model", "threat", BREAKS_AT, "eps in", "return there", "strongest"]


def threat_tables(leaderboard: pd.DataFrame) -> Iterator[Table]:
    """A table for each game, of the agents that met several threats, or whose breaking eps is known."""
    table = pd.DataFrame(leaderboard)
    if table["threat"].nunique() < 2 and table["breaking_eps"].isna().all():
        return
    rows = table[table["attack"] == WORST].join(brackets(table)[["holds", "breaks"]], how="inner")
    rows = rows[rows["eps"] == rows["breaks"].where(rows["breaks"] < math.inf, rows["holds"])]
    agents = rows.groupby(["env", "model"])
    rows = rows[(agents["threat"].transform("nunique") > 1) | (agents["breaking_eps"].transform("count") > 0)]
    for env, own in rows.sort_values(["model", "threat"]).groupby("env"):
        yield Table(f"Where agents break on {env}", _HEADER, list(map(_line, own.to_dict("records"))))


def _line(row: Row) -> list[str]:
    holds, breaks = format_eps(row["holds"]), format_eps(row["breaks"])
    if pd.notna(row["breaking_eps"]):
        where = breaks
    elif row["breaks"] == math.inf:
        where = f"above {holds}"
    else:
        where = f"{holds} to {breaks}" if row["holds"] else f"{breaks} or less"
    unit = unit_in_words(row["threat"], row["eps_unit"])
    return [row["model"], row["threat"], Figure(where, row["eps"]), unit or "-", figure_of(row), row["strongest"]]
