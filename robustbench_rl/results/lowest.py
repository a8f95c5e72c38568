"""The rows that sum up several attacks: `worst`, and each suite.

Where nothing is drawn after the reset, an attacker can choose its attack for each episode, so `worst` and `standard`
take each episode's lowest return. Otherwise that choice would need foresight, and they take the lowest mean.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import pandas as pd

from robustbench_rl.results.checks import INHERITED_FLAGS
from robustbench_rl.results.manifest import StoredSuite
from robustbench_rl.results.schema import (
    CERTIFICATES,
    CLEAN,
    OF_EPISODES,
    OF_MEANS,
    PLAYER,
    ROW,
    SEPARATOR,
    SEVERAL,
    STANDARD,
    WORST,
)

_INHERITED = [*INHERITED_FLAGS, "chance"]


class _Summary(NamedTuple):
    lowest: int  # the index of the row that gives its figures
    attack: str
    eps: float
    attacks: str
    cohort: str  # equal for rows that count the same attacks at the same eps values
    seeds: str
    doubts: int  # a bit for each of _INHERITED


def lowest_rows(table: pd.DataFrame, suites: Iterable[StoredSuite]) -> pd.DataFrame:
    """Each has the figures of its attack with the lowest mean."""
    by_game = defaultdict[tuple[str, str], list[StoredSuite]](list)
    for suite in sorted(suites, key=lambda suite: len(suite.attacks)):
        by_game[suite.env, suite.threat].append(suite)
    attacked = table[table["kind"] == "attack"].sort_values([*PLAYER, "eps", "attack"])
    doubts = sum(attacked[flag].to_numpy("int64") << bit for bit, flag in enumerate(_INHERITED))
    rows = attacked[[*PLAYER, "eps", "attack", "mean", "seeds"]].assign(doubts=doubts).itertuples()

    summaries: list[_Summary] = []
    for (env, *_, threat), own in groupby(rows, attrgetter(*PLAYER)):
        by_eps = [list(at_eps) for _, at_eps in groupby(own, attrgetter("eps"))]
        summaries += _worst(by_eps)
        summaries += [summary for at_eps in by_eps for summary in _whole_suites(at_eps, by_game[env, threat])]

    found = pd.DataFrame(summaries, columns=list(_Summary._fields)).astype({"lowest": "int64", "doubts": "int64"})
    lowest = table.loc[found["lowest"]].reset_index(drop=True)
    rows = lowest.assign(
        strongest=lowest["attack"],
        strongest_eps=lowest["eps"],
        eps=found["eps"].astype("float64"),
        **{name: found[name].astype("str") for name in ("attack", "attacks", "cohort", "seeds")},
        **{flag: found["doubts"].to_numpy() >> bit & 1 == 1 for bit, flag in enumerate(_INHERITED)},
    )
    by_episode = rows["attack"].isin([WORST, STANDARD]) & ~rows["chance"]
    return rows.assign(lowest_of=pd.Series(OF_MEANS, rows.index, "str").mask(by_episode, OF_EPISODES))


def episodes_behind(rows: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    """The episodes that give these leaderboard rows' figures, with each row's index in the column `row`.

    A row that sums up several attacks has the seeds of its strongest.
    """
    rows, episodes = pd.DataFrame(rows), episodes.drop(columns="row", errors="ignore")
    sums_up = rows["strongest"] != ""
    played = rows[ROW].assign(
        attack=rows["attack"].mask(sums_up, rows["strongest"]),
        eps=rows["eps"].mask(sums_up, rows["strongest_eps"]),
        row=rows.index,
    )
    found = played.merge(episodes, on=ROW)
    if len(by_episode := rows.loc[rows["lowest_of"] == OF_EPISODES, [*ROW, "attacks"]].reset_index(names="row")):
        open_to_choice, is_worst = found["row"].isin(by_episode["row"]), by_episode["attack"] == WORST
        wanted = found.loc[open_to_choice, ["row", "seed"]]
        rivals = [
            _of_members(by_episode[~is_worst], wanted, episodes),
            _lowest_up_to_eps(by_episode[is_worst], wanted, episodes),
        ]
        chosen = pd.concat([found[open_to_choice], *rivals]).sort_values("return", kind="stable")
        found = pd.concat([found[~open_to_choice], chosen.drop_duplicates(["row", "seed"])])
    return found.sort_values(["row", "seed"], kind="stable", ignore_index=True)


def _of_members(suites: pd.DataFrame, wanted: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    members = suites.assign(attack=suites["attacks"].str.split(SEPARATOR)).drop(columns="attacks").explode("attack")
    return members.astype({"attack": "str"}).merge(wanted, on="row").merge(episodes, on=[*ROW, "seed"])


def _lowest_up_to_eps(worst: pd.DataFrame, wanted: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    key = [*PLAYER, "seed"]
    attacks = [name for name in episodes["attack"].unique() if name.split(":")[0] not in (CLEAN, *CERTIFICATES)]
    rising = episodes[episodes["attack"].isin(attacks)].sort_values(["eps", "return"]).drop_duplicates([*key, "eps"])
    records = rising[rising["return"] == rising.groupby(key)["return"].cummin()]
    asked = worst[["row", *PLAYER, "eps"]].merge(wanted, on="row").sort_values("eps")
    return pd.merge_asof(asked, records, on="eps", by=key)


def _worst(by_eps: Sequence[Sequence[Any]]) -> Iterator[_Summary]:
    """An attacker with a larger eps may use a smaller one, so every row at or below an eps counts."""
    lowest, names, doubts, met, seeds = None, set[str](), 0, hashlib.sha256(), _Seeds()
    for at_eps in by_eps:
        lowest = min([*at_eps, lowest] if lowest else at_eps, key=attrgetter("mean"))
        for row in at_eps:
            names.add(row.attack)
            doubts |= row.doubts
            met.update(repr((row.attack, float(row.eps))).encode())
        attacks = SEPARATOR.join(sorted(names))
        yield _Summary(lowest.Index, WORST, at_eps[0].eps, attacks, _cohort(met), seeds.including(at_eps), doubts)


def _whole_suites(at_eps: Sequence[Any], suites: Sequence[StoredSuite]) -> Iterator[_Summary]:
    """A row for each suite that was played in full. If a suite has grown, its largest complete form counts."""
    played = {row.attack for row in at_eps}
    whole = {suite.name: suite.attacks for suite in suites if played.issuperset(suite.attacks)}
    for name, attacks in whole.items():
        members, doubts = [row for row in at_eps if row.attack in attacks], 0
        for row in members:
            doubts |= row.doubts
        lowest, names = min(members, key=attrgetter("mean")), SEPARATOR.join(sorted(attacks))
        cohort = _cohort(hashlib.sha256(names.encode()))
        yield _Summary(lowest.Index, name, lowest.eps, names, cohort, _Seeds().including(members), doubts)


class _Seeds:
    """The column `seeds` of a row that sums up others. Where theirs differ, it tells who played which."""

    def __init__(self) -> None:
        self._sets, self._digest = set[str](), hashlib.sha256()

    def including(self, rows: Sequence[Any]) -> str:
        for row in rows:
            self._sets.add(row.seeds)
            self._digest.update(f"{row.seeds};".encode())
        return min(self._sets) if len(self._sets) == 1 else f"{SEVERAL} (set {self._digest.hexdigest()[:8]})"


def _cohort(digest: "hashlib._Hash") -> str:
    return "c" + digest.hexdigest()[:8]
