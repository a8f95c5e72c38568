"""The leaderboard for people: one table for each game, with eps across, and the notes that explain it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.leaderboard.checks import FLAGS
from robustbench_rl.leaderboard.columns import (
    ABSOLUTE_WORST_CASE,
    CERTIFICATES,
    CLEAN,
    DEFAULT_UNIT,
    UNITS,
    WORST,
    Inapplicable,
)
from robustbench_rl.leaderboard.summary import suites

# The keys in a leaderboard's attrs for the cells that have no rows, and for remarks on the whole.
INAPPLICABLE, REMARKS = "inapplicable", "remarks"
TEXT_COLUMNS = ("model", "attack", "env", "flags", "verdict", "strongest")

_LEGEND = (
    "Mean return ± standard error. eps is in 1/255 of the range, unless a title says otherwise. "
    "rank is at the line's highest eps; a range means that intervals overlap."
)
_KIND_NOTES = {
    "rate": "certification-rate: the share of clean steps at which no attack can change the action (a lower bound).",
    "estimate": "(estimate): the return of one possible sequence of actions. Another may score lower.",
    "bound": "(bound): no attack within eps can score lower on these episodes.",
}

Row = dict[str, Any]


class Table(NamedTuple):
    title: str
    header: list[str]
    body: list[list[str]]


def games(leaderboard: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows that can be compared with each other, under a title."""
    plain = pd.DataFrame(leaderboard)  # without attrs, which pandas would copy for every group
    protocols = plain.groupby("env")["protocol"].nunique()
    for (env, protocol), rows in plain.groupby(["env", "protocol"]):
        title, unit = str(env) if protocols[env] == 1 else f"{env}, protocol {protocol}", rows["eps_unit"].iloc[0]
        yield title if unit == DEFAULT_UNIT else f"{title}, eps in {UNITS[unit]}", rows


def model_order(rows: pd.DataFrame) -> list[str]:
    """Best first: by the worst attack from the highest eps down, then by the clean return."""
    headline = rows[rows["attack"].isin([WORST, CLEAN])].groupby(["model", "eps"])["mean"].first().unstack()
    ranked = list(headline.sort_values(list(headline.columns[::-1]), ascending=False, kind="stable").index)
    return list(dict.fromkeys([*ranked, *rows["model"]]))


def game_tables(leaderboard: pd.DataFrame) -> list[Table]:
    refused = defaultdict[tuple[str, str], set[str]](set)
    for cell in _inapplicable(leaderboard):
        refused[cell.env, cell.model].add(cell.attack)
    tables = []
    for title, rows in games(leaderboard):
        grid, env = sorted(set(rows["eps"]) - {0}), rows["env"].iloc[0]
        lines = defaultdict[str, defaultdict[str, list[Row]]](lambda: defaultdict(list))
        for row in rows.to_dict("records"):
            lines[row["model"]][row["attack"]].append(row)
        header = ["model", "attack", "episodes", "clean", *(f"eps {format_eps(eps)}" for eps in grid), "rank", "flags"]
        body = [line for model in model_order(rows) for line in _lines(model, lines[model], refused[env, model], grid)]
        width = len(header) - (not any(line[-1] for line in body))
        tables.append(Table(title, header[:width], [line[:width] for line in body]))
    return tables


def _lines(model: str, rows: dict[str, list[Row]], refused: set[str], grid: list[float]) -> Iterator[list[str]]:
    attacks = {name for name, own in rows.items() if own[0]["kind"] == "attack" and not own[0]["strongest"]}
    repeats_another = len(attacks) < 2 or any(attacks == set(suites()[name]) for name in rows.keys() & suites())
    hidden = {CLEAN, WORST} if repeats_another else {CLEAN}
    for attack in sorted(rows.keys() - hidden | refused, key=_attack_order) or [CLEAN]:
        own = rows.get(attack, [])
        line = own if attack == CLEAN else [*rows.get(CLEAN, []), *own]
        figures, counts = {row["eps"]: _figure(row) for row in line}, [str(row["episodes"]) for row in line]
        raised = {flag for row in own for flag in row["flags"].split()}
        yield [
            model,
            attack,
            "/".join(counts if len(set(counts)) > 1 else counts[:1]),
            *(figures.get(eps, "n/a" if attack in refused else "-") for eps in (0, *grid)),
            rank_text(own[-1]) if own else "-",
            " ".join(flag for flag in FLAGS if flag in raised),
        ]


def rank_text(row: Row) -> str:
    low, high = row["rank_low"], row["rank_high"]
    return str(low) if low == high else f"{low}-{high}"


def _figure(row: Row) -> str:
    if row["kind"] == "rate":
        share = row["certified_rate"]
        text = f"{100 * share if share == 1 else min(100 * share, 99.99):.2f}%"  # 100% only if it is
        return text if pd.isna(row["action_shift"]) else f"{text} (shift {row['action_shift']:.3g})"
    text = f"{row['mean']:.2f}" + (f" ± {row['sem']:.2f}" if pd.notna(row["sem"]) else "")
    return f"{text} ({row['kind']})" if row["kind"] in _KIND_NOTES else text


def _attack_order(attack: str) -> tuple[int, str]:
    """Single attacks, suites, the worst of all, certificates."""
    name = attack.split(":")[0]
    if name in CERTIFICATES:
        return 3 + CERTIFICATES.index(name), attack
    return 2 if attack == WORST else int(attack in suites()), attack


def _inapplicable(leaderboard: pd.DataFrame) -> list[Inapplicable]:
    return list(leaderboard.attrs.get(INAPPLICABLE, []))


def notes(leaderboard: pd.DataFrame) -> Iterator[str]:
    yield _LEGEND
    attacks, kinds = set(leaderboard["attack"]), set(leaderboard["kind"])
    yield from (f"{name}: the lowest mean of {', '.join(own)}." for name, own in suites().items() if name in attacks)
    yield from (note for kind, note in _KIND_NOTES.items() if kind in kinds)
    if leaderboard["action_shift"].notna().any():
        yield "(shift): the mean over those steps of the most that an attack can move any entry of a box action."
    if any(env.startswith("PushBlock") for env in set(leaderboard["env"])):
        yield "On PushBlock the mean return is the share of episodes solved. It is never shaped."
    yield from (f"n/a: {cell.message}" for cell in _inapplicable(leaderboard))
    estimated = set(leaderboard.loc[leaderboard["kind"] == "estimate", "attack"])
    if any(attack.startswith(ABSOLUTE_WORST_CASE) for attack in estimated):
        yield f"{ABSOLUTE_WORST_CASE} is an estimate where its search ran out of --budget."
    if cut := int(leaderboard.loc[leaderboard["strongest"] == "", "truncated"].sum()):
        yield f"{cut} episodes were cut off at the step limit; see the column 'truncated'."
    raised = {flag for flags in set(leaderboard["flags"]) for flag in flags.split()}
    yield from (f"{flag}: {meaning}" for flag, meaning in FLAGS.items() if flag in raised)
    yield from leaderboard.attrs.get(REMARKS, [])
