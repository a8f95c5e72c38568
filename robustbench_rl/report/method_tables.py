"""The tables that sum up: of groups, of scores across games, and of threats."""

from collections.abc import Iterator

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.report.formats import Figure, Table, interval, number, with_eps_reached
from robustbench_rl.report.threat_tables import BREAKS_NOTE, threat_tables
from robustbench_rl.results.schema import CLEAN, GROUPS, SCORES, attack_in_words
from robustbench_rl.results.standings import Row, games, under_threat

_GROUP_NOTE = (
    "A group's figure is the mean over its runs. Its 95% interval resamples runs, then episodes, and needs two runs."
)
_SCORE_NOTE = (
    "score: the mean over the games of (return - blind) / (the best clean return here - blind). "
    "Where a game has one run, the interval covers only its episodes."
)


def method_tables(leaderboard: pd.DataFrame) -> list[Table]:
    tables = []
    if groups := leaderboard.attrs.get(GROUPS):
        tables += [_group_table(title, rows) for title, rows in games(pd.DataFrame(groups))]
    if scores := leaderboard.attrs.get(SCORES):
        tables += [
            _score_table(under_threat(*key), rows) for key, rows in pd.DataFrame(scores).groupby(["envs", "threat"])
        ]
    return [*tables, *threat_tables(leaderboard)]


def method_notes(leaderboard: pd.DataFrame) -> Iterator[str]:
    yield from (note for key, note in ((GROUPS, _GROUP_NOTE), (SCORES, _SCORE_NOTE)) if leaderboard.attrs.get(key))
    if next(threat_tables(leaderboard), None):
        yield BREAKS_NOTE


def _in_order(rows: pd.DataFrame, figure: str) -> list[Row]:
    """The rows in order. `best` marks the top of its peers, and `apart` one that met other attacks than most."""
    peers = rows.groupby(["attack", "eps", "cohort"], dropna=False)[figure]
    rows = rows.assign(peers=peers.transform("size"), attacked=rows["attack"] != CLEAN)
    rows["best"] = (rows[figure] == peers.transform("max")) & (rows["peers"] > 1)
    rows = rows.sort_values(
        ["attacked", "eps", "attack", "peers", "cohort", figure], ascending=[True, True, True, False, True, False]
    )
    rows["apart"] = rows["cohort"] != rows.groupby(["attack", "eps"], dropna=False)["cohort"].transform("first")
    return rows.to_dict("records")


def _attack_and_eps(row: Row) -> list[str]:
    eps = Figure("each game's highest" if pd.isna(row["eps"]) else format_eps(row["eps"]), row["eps"])
    return [
        attack_in_words(row["attack"], row["attacks"])
        + " (other attacks, seeds or protocol: ranked apart)" * row["apart"],
        eps,
    ]


def _group_table(title: str, rows: pd.DataFrame) -> Table:
    ordered = _in_order(rows.assign(cohort=rows["cohort"] + rows["seeds"]), "mean")
    body = [
        [
            row["group"] + " (failed)" * bool(row["failed"]), *_attack_and_eps(row), number(row["runs"], "d"),
            number(row["mean"], best=row["best"]), interval(row), number(row["iqm"]),
        ]
        for row in ordered
    ]  # fmt: skip
    table = Table(f"Groups on {title}", ["group", "attack", "eps", "runs", "mean", "95% interval", "IQM"], body)
    return with_eps_reached(table, [row["eps_reached"] for row in ordered])


def _score_table(envs: str, rows: pd.DataFrame) -> Table:
    ordered = _in_order(rows, "score")
    body = [
        [
            row["name"],
            *_attack_and_eps(row),
            number(row["runs"], "d"),
            number(row["score"], best=row["best"]),
            interval(row),
        ]
        for row in ordered
    ]
    table = Table(f"Across {envs}", ["name", "attack", "eps", "runs", "score", "95% interval"], body)
    return with_eps_reached(table, [row["eps_reached"] for row in ordered])
