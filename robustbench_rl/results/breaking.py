"""The eps at which an agent breaks: where it has lost half its lead over blind play."""

from typing import Any

import pandas as pd

from robustbench_rl.results.schema import CLEAN, PLAYER
from robustbench_rl.specs.threats import eps_rule

CLOSE = 1.05  # the factor within which a breaking eps is known
CURVE = [*PLAYER, "attack"]


def is_broken(table: pd.DataFrame) -> "pd.Series[Any]":
    """For each leaderboard row. It is missing where the agent has no lead, or the results do not tell."""
    clean = table["mean"].where(table["attack"] == CLEAN).groupby([table[key] for key in PLAYER]).transform("max")
    return (table["mean"] <= (clean + table["blind"]) / 2).astype("boolean").where(clean > table["blind"])


def is_close(holds: Any, breaks: Any, whole: Any) -> Any:
    """It takes numbers or columns."""
    return (breaks <= CLOSE * holds) | (whole & (breaks <= holds + 1))


def brackets(table: pd.DataFrame) -> pd.DataFrame:
    """For the curve of each attacked row: the least eps at which the agent `breaks`, and where it last `holds`.

    `breaking_eps` is the first, where the two are close. An agent that never broke has infinity.
    """
    rows = table.assign(broken=is_broken(table)).query("kind == 'attack'").dropna(subset="broken")
    curves = [rows[key] for key in CURVE]
    breaks = rows["eps"].where(rows["broken"].astype(bool), float("inf")).groupby(curves).transform("min")
    holds = rows["eps"].where(rows["eps"] < breaks, 0).groupby(curves).transform("max")
    whole = rows["threat"].isin([threat for threat in rows["threat"].unique() if eps_rule(threat).whole])
    return pd.DataFrame(
        {"holds": holds, "breaks": breaks, "breaking_eps": breaks.where(is_close(holds, breaks, whole))}
    )
