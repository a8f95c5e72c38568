"""The rows that sum up several attacks by the lowest mean among them: `worst`, and each suite."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import pandas as pd

from robustbench_rl.results.checks import INHERITED_FLAGS
from robustbench_rl.results.manifest import StoredSuite
from robustbench_rl.results.schema import PLAYER, SEPARATOR, WORST


class _Summary(NamedTuple):
    lowest: int  # the index of the row that gives its figures
    attack: str
    eps: float
    attacks: str
    cohort: str  # equal for rows that count the same attacks at the same eps values
    doubts: int  # a bit for each of INHERITED_FLAGS


def lowest_rows(table: pd.DataFrame, suites: Iterable[StoredSuite]) -> pd.DataFrame:
    by_game = defaultdict[tuple[str, str], list[StoredSuite]](list)
    for suite in sorted(suites, key=lambda suite: len(suite.attacks)):
        by_game[suite.env, suite.threat].append(suite)
    attacked = table[table["kind"] == "attack"].sort_values([*PLAYER, "eps", "attack"])
    doubts = sum(attacked[flag].to_numpy("int64") << bit for bit, flag in enumerate(INHERITED_FLAGS))
    rows = attacked[[*PLAYER, "eps", "attack", "mean"]].assign(doubts=doubts).itertuples()

    summaries: list[_Summary] = []
    for (env, *_, threat), own in groupby(rows, attrgetter(*PLAYER)):
        by_eps = [list(at_eps) for _, at_eps in groupby(own, attrgetter("eps"))]
        summaries += _worst(by_eps)
        summaries += [summary for at_eps in by_eps for summary in _whole_suites(at_eps, by_game[env, threat])]

    found = pd.DataFrame(summaries, columns=list(_Summary._fields)).astype({"lowest": "int64", "doubts": "int64"})
    lowest = table.loc[found["lowest"]].reset_index(drop=True)
    return lowest.assign(
        strongest=lowest["attack"],
        strongest_eps=lowest["eps"],
        eps=found["eps"].astype("float64"),
        **{name: found[name].astype("str") for name in ("attack", "attacks", "cohort")},
        **{flag: found["doubts"].to_numpy() >> bit & 1 == 1 for bit, flag in enumerate(INHERITED_FLAGS)},
    )


def _worst(by_eps: Sequence[Sequence[Any]]) -> Iterator[_Summary]:
    """An attacker with a larger eps may use a smaller one, so every row at or below an eps counts."""
    lowest, names, doubts, met = None, set[str](), 0, hashlib.sha256()
    for at_eps in by_eps:
        lowest = min([*at_eps, lowest] if lowest else at_eps, key=attrgetter("mean"))
        for row in at_eps:
            names.add(row.attack)
            doubts |= row.doubts
            met.update(repr((row.attack, float(row.eps))).encode())
        yield _Summary(lowest.Index, WORST, at_eps[0].eps, SEPARATOR.join(sorted(names)), _cohort(met), doubts)


def _whole_suites(at_eps: Sequence[Any], suites: Sequence[StoredSuite]) -> Iterator[_Summary]:
    """A row for each suite that was played in full. If a suite has grown, its largest complete form counts."""
    played = {row.attack for row in at_eps}
    whole = {suite.name: suite.attacks for suite in suites if played.issuperset(suite.attacks)}
    for name, attacks in whole.items():
        members, doubts = [row for row in at_eps if row.attack in attacks], 0
        for row in members:
            doubts |= row.doubts
        lowest, names = min(members, key=attrgetter("mean")), SEPARATOR.join(sorted(attacks))
        yield _Summary(lowest.Index, name, lowest.eps, names, _cohort(hashlib.sha256(names.encode())), doubts)


def _cohort(digest: "hashlib._Hash") -> str:
    return "c" + digest.hexdigest()[:8]
