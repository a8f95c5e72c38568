"""From episode rows to leaderboard rows."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from robustbench_rl.leaderboard import columns
from robustbench_rl.leaderboard.columns import CELL, CLEAN, LEADERBOARD_COLUMNS, WORST

RESAMPLES = 2000
_MOST_BOOTSTRAPPED = 1000  # distinct returns; beyond that the mean is as good as normal


def confidence_interval(returns: NDArray[np.float64]) -> tuple[float, float]:
    """A 95% percentile bootstrap interval for the mean. It does not depend on the order of `returns`."""
    count = len(returns)
    values, repeats = np.unique(returns, return_counts=True)
    if count < 2:
        return np.nan, np.nan
    if len(values) > _MOST_BOOTSTRAPPED:
        half = 1.96 * returns.std(ddof=1) / count**0.5
        return returns.mean() - half, returns.mean() + half
    means = np.random.default_rng(0).multinomial(count, repeats / count, RESAMPLES) @ values / count
    low, high = np.quantile(means, [0.025, 0.975])
    return low, high


def _kind(attack: str, rows: pd.DataFrame) -> str:
    """What a row's figure is: see docs/results.md."""
    name = attack.split(":")[0]
    if name == columns.ABSOLUTE_WORST_CASE:
        return "bound" if rows["complete"].fillna(False).all() else "estimate"
    return {CLEAN: "clean", columns.CERTIFICATION_RATE: "rate", columns.GREEDY_WORST_CASE: "estimate"}.get(
        name, "attack"
    )


def _row(rows: pd.DataFrame) -> dict[str, Any]:
    first, steps = rows.iloc[0], rows["length"].sum()
    low, high = confidence_interval(rows["return"].to_numpy())
    return {name: first[name] for name in (*CELL, "protocol")} | {
        "episodes": len(rows),
        "distinct": rows["trace"].nunique(),
        "mean": rows["return"].mean(),
        "sem": rows["return"].sem(),
        "ci_low": low,
        "ci_high": high,
        "flip_rate": rows["flips"].sum() / steps,
        "kind": _kind(first["attack"], rows),
        "truncated": rows["truncated"].sum(),
        "certified_rate": rows["certified"].sum() / steps if rows["certified"].notna().all() else np.nan,
        "strongest": "",
    }


def summarise(episodes: pd.DataFrame) -> pd.DataFrame:
    """One row for each game, model, attack and eps, and a `worst` row for each eps that was attacked."""
    rows = [_row(group) for _, group in episodes.groupby([*CELL, "protocol"])]
    table = pd.DataFrame(rows, columns=list(LEADERBOARD_COLUMNS)).astype({"strongest": "str"})
    if table.empty:
        return table
    attacked = table[table["kind"] == "attack"]
    worst = attacked.loc[attacked.groupby(["env", "model", "eps", "protocol"])["mean"].idxmin()]
    table = pd.concat([table, worst.assign(attack=WORST, strongest=worst["attack"])], ignore_index=True)
    figure = table["mean"].where(table["kind"] != "rate", table["certified_rate"]).round(9)
    peers = [table[name] for name in ("env", "attack", "eps", "protocol")]
    table["rank"] = figure.groupby(peers).rank(method="min", ascending=False).astype("int64")
    return table.sort_values(["env", "model", "eps", "attack"], ignore_index=True)
