"""The leaderboard for people: one table for each game, with eps across."""

import re
from collections.abc import Iterator

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.leaderboard.columns import ABSOLUTE_WORST_CASE, CERTIFICATES, CLEAN, WORST, Inapplicable

Table = list[list[str]]  # the first row is the header

INAPPLICABLE = "inapplicable"  # the key in a leaderboard's attrs for the cells that have no rows
_LEGEND = "Mean return ± standard error. eps is in units of 1/255."
_KIND_NOTES = {
    "rate": "certification-rate: the share of clean steps at which no attack can change the action (a lower bound).",
    "estimate": "(estimate): the return of one possible sequence of actions. Another may score lower.",
    "bound": "(bound): no attack within eps can score lower on these episodes.",
}


def _figure(row: pd.Series) -> str:
    if row["kind"] == "rate":
        share = row["certified_rate"]
        return f"{100 * share if share == 1 else min(100 * share, 99.99):.2f}%"  # 100% only if it is
    text = f"{row['mean']:.2f}" + (f" ± {row['sem']:.2f}" if pd.notna(row["sem"]) else "")
    return f"{text} ({row['kind']})" if row["kind"] in _KIND_NOTES else text


def _model_order(rows: pd.DataFrame) -> list[str]:
    """Best first: by the worst attack from the highest eps down, then by the clean return."""
    headline = rows[rows["attack"].isin([WORST, CLEAN])].pivot_table("mean", "model", "eps")
    ranked = list(headline.sort_values(list(headline.columns[::-1]), ascending=False, kind="stable").index)
    return list(dict.fromkeys([*ranked, *rows["model"]]))


def _attack_order(attack: str) -> tuple[int, str]:
    name = attack.split(":")[0]
    return (2 + CERTIFICATES.index(name) if name in CERTIFICATES else int(attack == WORST)), attack


def _inapplicable(rows: pd.DataFrame) -> list[Inapplicable]:
    return list(rows.attrs.get(INAPPLICABLE, []))


def _game_table(rows: pd.DataFrame) -> Table:
    grid = sorted(set(rows["eps"]) - {0})
    table = [["model", "attack", "episodes", "clean", *(f"eps {format_eps(eps)}" for eps in grid)]]
    for model in _model_order(rows):
        own = rows[rows["model"] == model]
        hidden = {CLEAN, WORST} if own.loc[own["kind"] == "attack", "attack"].nunique() <= 2 else {CLEAN}
        refused = {cell.attack for cell in _inapplicable(own) if (cell.env, cell.model) == (own["env"].iloc[0], model)}
        for attack in sorted(set(own["attack"]) - hidden | refused, key=_attack_order) or [CLEAN]:
            line = own[own["attack"].isin([attack, CLEAN])]
            figures = {row["eps"]: _figure(row) for _, row in line.iterrows()}
            counts = line["episodes"].astype(str)
            episodes = counts.iloc[0] if counts.nunique() == 1 else "/".join(counts)
            blank = "n/a" if attack in refused else "-"
            table.append([model, attack, episodes, *(figures.get(eps, blank) for eps in (0, *grid))])
    return table


def _notes(leaderboard: pd.DataFrame) -> Iterator[str]:
    yield _LEGEND
    yield from (note for kind, note in _KIND_NOTES.items() if (leaderboard["kind"] == kind).any())
    if leaderboard["env"].str.startswith("PushBlock").any():
        yield "On PushBlock the mean return is the share of episodes solved. It is never shaped."
    yield from (f"n/a: {cell.message}" for cell in _inapplicable(leaderboard))
    searched = leaderboard[leaderboard["attack"].str.startswith(ABSOLUTE_WORST_CASE)]
    if (searched["kind"] == "estimate").any():
        yield f"{ABSOLUTE_WORST_CASE} is an estimate where its search ran out of --budget."
    if cut := int(leaderboard.loc[leaderboard["attack"] != WORST, "truncated"].sum()):
        yield f"{cut} episodes were cut off at the step limit; see the column 'truncated'."


def _aligned(table: Table) -> Table:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        [
            cell.ljust(width) if index < 2 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in table
    ]


def as_text(leaderboard: pd.DataFrame) -> str:
    blocks = [
        "\n".join([str(env), *("  " + "   ".join(row) for row in _aligned(_game_table(rows)))])
        for env, rows in leaderboard.groupby("env")
    ]
    return "\n\n".join([*blocks, "\n".join(_notes(leaderboard))])


def _escape(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text)


def as_markdown(leaderboard: pd.DataFrame, remarks: list[str]) -> str:
    blocks = ["# Leaderboard"]
    for env, rows in leaderboard.groupby("env"):
        header, *body = _aligned([[_escape(cell) for cell in row] for row in _game_table(rows)])
        rule = ["-" * len(cell) if index < 2 else "-" * (len(cell) - 1) + ":" for index, cell in enumerate(header)]
        blocks += [f"## {_escape(str(env))}", "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))]
    return "\n\n".join([*blocks, *map(_escape, [*_notes(leaderboard), *remarks])]) + "\n"
