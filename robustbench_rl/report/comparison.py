"""What changed between two sets of results."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.errors import UsageError
from robustbench_rl.report.formats import Table, interval, number
from robustbench_rl.results.csv_files import holds_episodes, read_figures
from robustbench_rl.results.groups import Globs, describe_methods, members, refuse_copies, with_returns
from robustbench_rl.results.lowest import episodes_behind
from robustbench_rl.results.schema import CELL, CERTIFICATION_RATE, CERTIFIED_RETURN, ROW, UNKNOWN, attack_in_words
from robustbench_rl.results.sources import Provenance, read_results
from robustbench_rl.results.standings import Row, under_threat
from robustbench_rl.results.statistics import NORMAL_95, paired_differences
from robustbench_rl.schema import differences

LOWER, HIGHER, SAME, UNCLEAR = "lower", "higher", "same", "within noise"
ONLY_A, ONLY_B, INCOMPARABLE = "only in A", "only in B", "other protocol"
REGRESSIONS = (LOWER, ONLY_A, INCOMPARABLE)

_COMPARED = [*ROW, "mean", "sem", "row", "cohort", "seeds", "attacks", "eps_reached"]
_LEGEND = (
    "difference is B minus A, with its 95% interval. It is paired over the seeds that both sides played, "
    "where both have their episodes. Ranks are among the models that both sides have."
)


class _Side(NamedTuple):
    figures: pd.DataFrame  # `row` leads to the episodes, and is -1 without them
    episodes: pd.DataFrame  # behind each row
    played: pd.DataFrame  # as they are stored
    provenance: Provenance


class Comparison(NamedTuple):
    rows: pd.DataFrame
    notes: list[str]

    def tables(self) -> list[Table]:
        header = ["model", "attack", "eps", "A", "B", "difference", "interval", "paired", "rank", "verdict"]
        return [
            Table(under_threat(*key), header, [_line(row) for row in rows.to_dict("records")])
            for key, rows in self.rows.groupby(["env", "threat"])
        ]


def compare(first: Path, second: Path, globs: Globs = ()) -> Comparison:
    a, b, missing = _read(first), _read(second), list[str]()
    if globs:
        group_of = members(globs, [*a.figures["model"], *b.figures["model"]])
        a, b = _grouped(a, group_of, first, missing), _grouped(b, group_of, second, missing)
    # Rows meet on their protocol too wherever a side has several for one game.
    several = pd.concat([side.figures.groupby(["env", "threat"])["protocol"].nunique() for side in (a, b)])
    keyed = (
        side.figures[_COMPARED].assign(
            among=side.figures["protocol"].where(
                side.figures["env"].isin([env for env, _ in several.index[several > 1]]), ""
            )
        )
        for side in (a, b)
    )
    rows = pd.merge(*keyed, how="outer", on=[*CELL, "among"], suffixes=("_a", "_b"))
    rows = rows.sort_values(["env", "model", "eps", "attack"], ignore_index=True)
    both = rows["mean_a"].notna() & rows["mean_b"].notna()
    known = (rows["protocol_a"] != UNKNOWN) & (rows["protocol_b"] != UNKNOWN)
    mismatched = both & known & (rows["protocol_a"] != rows["protocol_b"])
    rows = _with_differences(rows, a, b, both & ~mismatched)
    for side in "ab":
        alike = [rows[key] for key in ("env", "attack", "eps", "threat", "among", f"cohort_{side}", f"seeds_{side}")]
        peers = rows[f"mean_{side}"].where(both).round(9).groupby(alike)
        rows[f"rank_{side}"] = peers.rank(method="min", ascending=False).astype("Int64")
    same = (rows["difference"] == 0) & ~(rows["ci_high"] > 0)
    cases = [rows["mean_b"].isna(), rows["mean_a"].isna(), mismatched, rows["ci_high"] < 0, rows["ci_low"] > 0, same]
    rows["verdict"] = np.select(cases, [ONLY_A, ONLY_B, INCOMPARABLE, LOWER, HIGHER, SAME], UNCLEAR)
    notes = [f"A is {first}, B is {second}.", _LEGEND, *_mismatches(rows[mismatched], a.provenance, b.provenance)]
    if (both & ~known).any():
        notes.append("Some rows do not state their protocol. They are taken to be comparable.")
    cohorts = rows.loc[both, ["cohort_a", "cohort_b"]]
    if other := int(((cohorts != "").all(axis=1) & (cohorts["cohort_a"] != cohorts["cohort_b"])).sum()):
        notes.append(f"{other} rows of worst or of a suite count other attacks in B than in A.")
    if globs:
        notes.append("A group stands in the place of its models. Its interval covers the runs of both sides, unpaired.")
    notes += missing
    for side in "ab":
        short = rows.dropna(subset=f"eps_reached_{side}").drop_duplicates("model")
        notes += [
            f"In {side.upper()}, the training of {model} fell short: it reached eps {reached:.3g}."
            for model, reached in zip(short["model"], short[f"eps_reached_{side}"], strict=True)
        ]
    rows["attacks"] = rows["attacks_b"].fillna(rows["attacks_a"])
    shown = ["mean_a", "mean_b", "difference", "ci_low", "ci_high", "paired", "rank_a", "rank_b", "verdict"]
    return Comparison(
        rows[["env", "model", "attack", "eps", *shown, "protocol_a", "protocol_b", "attacks", "threat"]], notes
    )


def _read(path: Path) -> _Side:
    if path.is_dir() or holds_episodes(path):
        results = read_results(path)
        figures, played, provenance = results.leaderboard(), results.episodes, results.provenance
        figures["row"], episodes = figures.index, episodes_behind(figures, played)
    else:
        figures, provenance = read_figures(path).assign(row=-1), Provenance()
        episodes = played = pd.DataFrame({"row": [], "seed": [], "return": []}, dtype="int64")
    if figures.empty:
        raise UsageError(f"There are no finished rows in {path}.")
    is_rate = figures["attack"].str.startswith(CERTIFICATION_RATE)
    is_exact = is_rate | (figures["attack"] == CERTIFIED_RETURN)
    figures = figures.assign(
        mean=figures["mean"].mask(is_rate, figures["certified_rate"]),
        sem=figures["sem"].mask(is_exact, 0),
        row=figures["row"].mask(is_exact, -1),
    )
    return _Side(pd.DataFrame(figures), episodes, played, provenance)


def _grouped(side: _Side, group_of: dict[str, str], path: Path, missing: list[str]) -> _Side:
    """One side's figures with its groups in place of their models. Reasons for absent rows are added to `missing`."""
    if side.episodes.empty:
        raise UsageError(f"--group needs episodes, and {path} holds only means. Give its folder.")
    refuse_copies(side.figures, group_of, side.provenance)
    groups, reasons = describe_methods(with_returns(side.figures, side.played), group_of)
    missing += [f"{path}: {reason}" for reason in reasons]
    groups = groups.assign(model=groups["group"], sem=(groups["ci_high"] - groups["ci_low"]) / 2 / NORMAL_95, row=-1)
    parts = (side.figures[~side.figures["model"].isin(list(group_of))], groups)
    return side._replace(figures=pd.concat([part[_COMPARED] for part in parts if len(part)], ignore_index=True))


def _with_differences(rows: pd.DataFrame, a: _Side, b: _Side, comparable: "pd.Series[bool]") -> pd.DataFrame:
    difference = (rows["mean_b"] - rows["mean_a"]).round(9) + 0.0
    half = NORMAL_95 * np.hypot(rows["sem_a"], rows["sem_b"])
    rows = rows.assign(difference=difference, ci_low=difference - half, ci_high=difference + half, paired=0)
    pairs = rows.loc[comparable, ["row_a", "row_b"]].astype("int64").set_axis(["first", "second"], axis=1)
    paired = paired_differences(a.episodes, b.episodes, pairs).query("episodes > 1")
    sources = {"mean_a": "before", "mean_b": "after", "difference": "mean", "paired": "episodes"}
    for name, source in (sources | {"ci_low": "ci_low", "ci_high": "ci_high"}).items():
        rows.loc[paired.index, name] = paired[source].round(9) + 0
    return rows


def _mismatches(rows: pd.DataFrame, a: Provenance, b: Provenance) -> Iterator[str]:
    for env, old, new in rows[["env", "protocol_a", "protocol_b"]].drop_duplicates().itertuples(index=False):
        described = old in a.protocols and new in b.protocols
        changes = differences(a.protocols[old], b.protocols[new]) if described else [f"{old} in A, {new} in B"]
        yield f"The protocols differ on {env}, so its rows are not comparable: {'; '.join(changes)}."
    for section in ("models", "attacks"):
        before, after = getattr(a, section), getattr(b, section)
        for name in sorted(before.keys() & after.keys()):
            if changes := differences(before[name], after[name]):
                yield f"{name} differs: {'; '.join(changes)}."


def _line(row: Row) -> list[str]:
    style = ".4f" if row["attack"].startswith(CERTIFICATION_RATE) else ".2f"
    ranks = [str(rank) for rank in dict.fromkeys([row["rank_a"], row["rank_b"]]) if pd.notna(rank)]
    return [
        row["model"], attack_in_words(row["attack"], row["attacks"]), format_eps(row["eps"]),
        number(row["mean_a"], style), number(row["mean_b"], style),
        number(row["difference"], f"+{style}"), interval(row, f"+{style}"), str(row["paired"] or "-"),
        " to ".join(ranks) or "-", row["verdict"],
    ]  # fmt: skip
