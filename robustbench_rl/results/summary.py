"""From episode rows to leaderboard rows."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.results.breaking import brackets
from robustbench_rl.results.checks import FLAGS, no_better_than_blind, refuse_contradictions, run_checks
from robustbench_rl.results.lowest import episodes_behind, lowest_rows
from robustbench_rl.results.manifest import StoredSuite, for_every_game
from robustbench_rl.results.schema import (
    ABSOLUTE_WORST_CASE,
    BOX_MARK,
    CERTIFICATION_RATE,
    CERTIFIED_RETURN,
    CLEAN,
    GREEDY_WORST_CASE,
    LEADERBOARD_COLUMNS,
    NO_BETTER_THAN_BLIND,
    NOT_MEANS,
    OF_EPISODES,
    PEERS,
    PLAYER,
    ROW,
    SEPARATOR,
    TIME_LIMIT,
    UNKNOWN,
    model_key,
)
from robustbench_rl.results.smoothing import certified_return
from robustbench_rl.results.statistics import describe_groups, outcomes_of, rank_range
from robustbench_rl.specs.threats import eps_rule

# What a row's figure is: see docs/results.md.
_KINDS = {
    CLEAN: "clean",
    CERTIFICATION_RATE: "rate",
    GREEDY_WORST_CASE: "estimate",
    ABSOLUTE_WORST_CASE: "estimate",
    CERTIFIED_RETURN: "smoothed",
}
_FIGURES = [
    "mean", "sem", "ci_low", "ci_high", "iqm", "distinct", "flip_rate", "truncated", "cut_off", "clipped_rate",
    "touched_rate",
]  # fmt: skip
_ROUNDING = 1e-9


def numbered(episodes: pd.DataFrame) -> pd.DataFrame:
    """Adds the column `row`, which is equal for the episodes of one leaderboard row."""
    return episodes.assign(row=episodes.groupby(ROW).ngroup())


def summarise(
    episodes: pd.DataFrame, suites: Iterable[StoredSuite] = (), about: Mapping[str, Mapping[str, Any]] | None = None
) -> pd.DataFrame:
    """One row for each game, model, attack and eps, and rows for the worst attack overall and in each whole suite.

    `about` holds what the results say of each model's origin.
    """
    if episodes.empty:
        return pd.DataFrame(columns=list(LEADERBOARD_COLUMNS))
    refuse_contradictions(episodes)
    episodes = _with_blind_returns(numbered(episodes))
    table = _with_certified_returns(_measured(episodes), episodes)
    table = table.join(run_checks(table, episodes))
    lowest = lowest_rows(table, for_every_game(table["env"].unique(), suites))
    table = pd.concat([table, _with_lowest_episodes(lowest, episodes)], ignore_index=True)
    table["flags"] = table[list(FLAGS)].dot(np.array([f"{flag} " for flag in FLAGS], object)).astype("str").str.strip()
    table = _with_kept_and_auc(
        table.sort_values(["env", "model", "eps", "attack", "protocol", "threat"], ignore_index=True)
    )
    table = _ranked(_with_own_boxes(table, about or {}))
    reached = {key: facts["eps_reached"] for key, facts in (about or {}).items() if "eps_reached" in facts}
    table["eps_reached"] = [reached.get(key, np.nan) for key in map(model_key, table["model"], table["env"])]
    table["aids"] = [(about or {}).get(key, {}).get("aids", "") for key in map(model_key, table["model"], table["env"])]
    table["breaking_eps"] = brackets(table)["breaking_eps"]
    return table[list(LEADERBOARD_COLUMNS)]


def _with_certified_returns(table: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    """Such a row's figure is the bound that its episodes give, and has no interval."""
    for row in table.index[table["kind"] == "smoothed"]:
        own = episodes[episodes["row"] == row]
        if own[["smooth", "lower_bound"]].isna().any(axis=None) or not (own["smooth"] > 0).all():
            raise UsageError(f"The rows of {CERTIFIED_RETURN} need the columns smooth and lower_bound. Restore them.")
        ratio = own["eps"].iloc[0] / own["smooth"].min()
        bound = round(certified_return(own["return"].to_numpy(), own["lower_bound"].min(), ratio), 9)
        table.loc[row, ["mean", "lower_bound"]] = bound
        table.loc[row, ["sem", "ci_low", "ci_high", "iqm"]] = np.nan
    return table


def _with_lowest_episodes(lowest: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    """Where an episode's lowest return is not under the strongest attack, the row's figures are measured anew."""
    rows_so_far = lowest.groupby([*PLAYER, "attack"])["eps"].rank()
    has_choice = lowest["attacks"].str.contains(SEPARATOR, regex=False) | (rows_so_far > 1)
    if not (has_choice := has_choice & (lowest["lowest_of"] == OF_EPISODES)).any():
        return lowest
    chosen = episodes_behind(lowest[has_choice], episodes)
    means = chosen.groupby("row")["return"].mean()
    if not len(lower := means.index[means < lowest.loc[means.index, "mean"] - _ROUNDING]):
        return lowest
    # The clean episodes tell what a success would score. They get numbers that no row has.
    chosen, clean = chosen[chosen["row"].isin(lower)], episodes[episodes["attack"] == CLEAN]
    figures = _measured(pd.concat([chosen, clean.assign(row=clean["row"] + len(lowest))], ignore_index=True))
    figures = figures.loc[lower].assign(**{NO_BETTER_THAN_BLIND: lower.isin(no_better_than_blind(chosen))})
    columns = [*_FIGURES, NO_BETTER_THAN_BLIND]
    return pd.concat([lowest.drop(lower), lowest.loc[lower].drop(columns=columns).join(figures[columns])])


def _with_own_boxes(table: pd.DataFrame, about: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """In the unit `std`, only agents with one normaliser are peers. Where results do not tell, each has its own."""
    in_that_unit = table["threat"].isin([threat for threat in table["threat"].unique() if not eps_rule(threat).unit])
    own = table[(table["eps_unit"] == "std") & (table["kind"] != "clean") & in_that_unit]
    keys = map(model_key, own["model"], own["env"])
    boxes = [about.get(key, {}).get("box") or hashlib.sha256(key.encode()).hexdigest()[:8] for key in keys]
    table.loc[own.index, "cohort"] += pd.Series([BOX_MARK + box for box in boxes], own.index, "str")
    return table


def _with_blind_returns(episodes: pd.DataFrame) -> pd.DataFrame:
    """Every episode gets the blind return that its model's clean episode has for that seed."""
    key = [*PLAYER, "seed"]
    known = episodes.loc[episodes["blind_return"].notna(), [*key, "blind_return"]].drop_duplicates(key)
    return episodes.drop(columns="blind_return").merge(known, how="left", on=key)


def _measured(episodes: pd.DataFrame) -> pd.DataFrame:
    # Older files tell games apart only by their actions.
    by_game = (episodes["game"] != UNKNOWN).groupby(episodes["row"]).transform("all")
    games = episodes["game"].where(by_game, episodes["trace"])
    cut_off = episodes["truncated"] & ~episodes["flags"].str.contains(TIME_LIMIT, regex=False)
    rows = episodes.assign(game=games.where(games != UNKNOWN), knows_games=by_game, cut_off=cut_off).groupby("row")
    figures = describe_groups(episodes["return"], episodes["row"], outcomes_of(episodes))
    table = rows[[*ROW, "eps_unit", "knows_games"]].first().join(figures)
    sums, counts = (
        rows[["length", "flips", "truncated", "certified", "complete", "clipped", "touched"]].sum(),
        rows["certified"].count(),
    )
    steps_shift = episodes["action_shift"] * episodes["length"]
    family = table["attack"].str.split(":").str[0].astype("str")
    proved = (family == ABSOLUTE_WORST_CASE) & (sums["complete"] == table["episodes"]).astype(bool)
    bounds = episodes["lower_bound"].mask(episodes["complete"].fillna(False), episodes["return"])
    bounds = bounds.groupby(episodes["row"])
    return table.assign(
        family=family,
        kind=family.map(_KINDS).fillna("attack").mask(proved, "bound").astype("str"),
        distinct=rows["game"].nunique().astype("Int64").replace(0, pd.NA),
        flip_rate=sums["flips"] / sums["length"],
        truncated=sums["truncated"],
        clipped_rate=(sums["clipped"] / sums["length"]).astype("float64"),
        touched_rate=(sums["touched"] / sums["length"]).where(rows["touched"].count() > 0).astype("float64"),
        cut_off=rows["cut_off"].sum(),
        certified_rate=(sums["certified"] / sums["length"]).where(counts == table["episodes"]).astype("float64"),
        random_return=rows["random_return"].mean().astype("float64"),
        blind=rows["blind_return"]
        .mean()
        .astype("float64")
        .round(12)
        .where(rows["blind_return"].count() == rows.size()),
        action_shift=(steps_shift.groupby(episodes["row"]).sum(min_count=1) / sums["length"])
        .where(rows["action_shift"].count() == rows.size())  # an episode whose bounds overflowed has none
        .astype("float64")
        .round(12),
        chance=episodes["chance"].fillna(True).astype(bool).groupby(episodes["row"]).any(),
        lower_bound=bounds.mean().where(bounds.count() == rows.size()).astype("float64").round(12),
        lowest_of="",
        strongest="",
        strongest_eps=np.nan,
        attacks="",
        cohort="",
        seeds=_seeds(episodes),
    )


def _seeds(episodes: pd.DataFrame) -> "pd.Series[str]":
    """For each row, a text that is equal only for equal sets of seeds."""
    seeds = episodes.groupby("row")["seed"]
    first, last = seeds.min(), seeds.max()
    digest = (pd.util.hash_pandas_object(episodes["seed"], index=False) % 2**32).groupby(episodes["row"]).sum()
    span = first.astype("str") + " to " + last.astype("str")
    return span.where(last - first + 1 == seeds.nunique(), "some of " + span + " (set " + digest.astype("str") + ")")


def _with_kept_and_auc(table: pd.DataFrame) -> pd.DataFrame:
    """Adds the share of the clean return that is kept, and the mean height of the curve from eps 0 to this one."""
    clean_rows = table[table["kind"] == "clean"].drop_duplicates(PLAYER)
    own = table[PLAYER].merge(clean_rows, how="left")
    clean, random, mean = own["mean"], own["random_return"], table["mean"].where(table["kind"] != "rate")
    curves = [table[name] for name in (*PLAYER, "attack")]
    before = table[["eps", "mean"]].groupby(curves).shift().fillna({"eps": 0, "mean": clean})
    area = ((table["eps"] - before["eps"]) * (mean + before["mean"]) / 2).groupby(curves).cumsum(skipna=False)
    return table.assign(
        kept=((mean - random) / (clean - random)).where(clean > random).round(12),
        auc=(area / table["eps"].where(table["eps"] > 0)).round(12),
    )


def _ranked(table: pd.DataFrame) -> pd.DataFrame:
    is_rate, peers = table["kind"] == "rate", table.groupby(PEERS).ngroup()
    figure = table["mean"].mask(is_rate, table["certified_rate"].fillna(0)).round(9)
    # One episode has no interval, so it is tied with everything.
    low, high = (
        table[end].mask(table["kind"].isin(NOT_MEANS), figure).fillna(unknown).to_numpy()
        for end, unknown in (("ci_low", -np.inf), ("ci_high", np.inf))
    )
    best, worst = rank_range(low, high, peers.to_numpy())
    rank = figure.groupby(peers).rank(method="min", ascending=False).astype("int64")
    return table.assign(rank=rank, rank_low=best, rank_high=worst)
