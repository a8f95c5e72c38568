"""Models that are training seeds of one method, and that method's figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from robustbench_rl.envs.rewards import return_range
from robustbench_rl.errors import UsageError
from robustbench_rl.results.lowest import episodes_behind
from robustbench_rl.results.schema import NOT_MEANS, SEPARATOR, model_key, without_box
from robustbench_rl.results.sources import Provenance
from robustbench_rl.results.standings import listed
from robustbench_rl.results.statistics import (
    interquartile_mean,
    interval_of,
    resampled_runs,
    unseen_margins,
)
from robustbench_rl.user_code.fingerprints import is_same_behaviour

GROUP_COLUMNS = (
    "env",
    "group",
    "attack",
    "eps",
    "runs",
    "mean",
    "iqm",
    "ci_low",
    "ci_high",
    "attacks",
    "eps_reached",
    "threat",
    "aids",
    "failed",
)

Globs = Mapping[str, str | Sequence[str]] | Iterable[str]  # by group, or as NAME=GLOB


def members(globs: Globs, models: Iterable[str]) -> dict[str, str]:
    """The group of each model that is in one."""
    found: dict[str, str] = {}
    names = sorted(set(models))
    for group, glob in _pairs(globs):
        if not (matches := [model for model in names if model == glob or fnmatchcase(model, glob)]):
            known = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
            raise UsageError(f"No model matches '{glob}', of the group {group}. The results hold: {known}")
        for model in matches:
            if found.setdefault(model, group) != group:
                raise UsageError(f"{model} is in two groups, {found[model]} and {group}. Narrow one of the globs.")
    for group in set(found.values()) & (set(names) - found.keys()):
        raise UsageError(f"{group} names both a group and a model outside the groups. Rename the group.")
    return found


def _pairs(globs: Globs) -> Iterator[tuple[str, str]]:
    if isinstance(globs, Mapping):
        typed = [(name, glob) for name, own in globs.items() for glob in ([own] if isinstance(own, str) else own)]
    else:
        typed = [text.partition("=")[::2] for text in ([globs] if isinstance(globs, str) else globs)]
    for name, glob in typed:
        if not (name.strip() and glob.strip() and name.isprintable()):
            raise UsageError(f"Cannot read the group {name!r}. Write NAME=GLOB, as in --group 'mine=mine-seed*'.")
        yield name.strip(), glob.strip()


def with_returns(leaderboard: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    """The rows that are returns, each with its episodes' in the order of their seeds."""
    rows = pd.DataFrame(leaderboard)[~leaderboard["kind"].isin(NOT_MEANS)]
    behind = episodes_behind(rows, episodes)
    returns, places = behind["return"].to_numpy(), behind.groupby("row").indices
    return rows.assign(returns=[returns[places[row]] for row in rows.index])


def refuse_copies(rows: pd.DataFrame, group_of: Mapping[str, str], provenance: Provenance) -> None:
    """Copies of one checkpoint would make a method look as if it were steady across training runs."""
    behaviour = {(each["model"], each["env"]): each for each in provenance.fingerprints if not each["attack"]}
    players = sorted({player for player in zip(rows["model"], rows["env"], strict=True) if player[0] in group_of})
    weights = {player: provenance.models.get(model_key(*player), {}).get("weights") for player in players}
    for first, second in combinations(players, 2):
        if (group_of[first[0]], first[1]) != (group_of[second[0]], second[1]):
            continue
        same_weights = weights[first] and weights[first] == weights[second]
        if same_weights or is_same_behaviour(behaviour.get(first), behaviour.get(second)):
            raise UsageError(
                f"{first[0]} and {second[0]} are the same network, so they are not two training runs of the group "
                f"{group_of[first[0]]}. Narrow the glob to one of them."
            )


def describe_methods(rows: pd.DataFrame, group_of: Mapping[str, str]) -> tuple[pd.DataFrame, list[str]]:
    """The groups' rows, and why any are missing. `rows` are from `with_returns`.

    Besides GROUP_COLUMNS, the rows have what decides who is ranked together. A row needs every run of its group: one
    that was left out may be the one that failed.
    """
    rows = rows.assign(group=rows["model"].map(group_of)).dropna(subset="group")
    found, reasons = [], []
    for (env, group, _), runs in rows.groupby(["env", "group", "threat"]):
        if runs["protocol"].nunique() > 1:
            raise UsageError(
                f"The models of the group {group} played {env} under different protocols: with other seeds, step "
                "limits or units of eps. Evaluate them alike, or narrow the glob."
            )
        lacking: dict[str, dict[str, list[float]]] = {}  # by cause, then attack
        for (eps, attack), own in runs.groupby(["eps", "attack"]):
            absent = sorted(set(runs["model"]) - set(own["model"]))
            if absent or own["cohort"].nunique() > 1:
                cause = f"it was not run on {', '.join(absent)}" if absent else _why_unlike(own["cohort"])
                lacking.setdefault(cause, {}).setdefault(attack, []).append(eps)
                continue
            alike = own.iloc[0][["protocol", "cohort", "attacks", "eps_unit", "threat"]].to_dict()
            alike["seeds"] = SEPARATOR.join(sorted(set(own["seeds"])))
            found.append({"env": env, "group": group, "attack": attack, "eps": eps, **_figures(own), **alike})
        reasons += [
            f"The group {group} has no row for {listed(met)} on {env}, since {cause}." for cause, met in lacking.items()
        ]
    return pd.DataFrame(found, columns=[*GROUP_COLUMNS, "protocol", "cohort", "seeds", "eps_unit"]), reasons


def _why_unlike(cohorts: pd.Series) -> str:
    if cohorts.map(without_box).nunique() > 1:
        return "its models met different attacks"
    return "its models were attacked in different boxes; see --eps-unit shared"


def _figures(runs: pd.DataFrame) -> dict[str, Any]:
    """A group's figures. Each run counts once, whatever its number of episodes. One run alone has no interval."""
    returns = list(runs["returns"])
    means, low, high = np.array([run.mean() for run in returns]), np.nan, np.nan
    if len(returns) > 1:
        margins = unseen_margins(means, runs["ci_low"].to_numpy(), runs["ci_high"].to_numpy())
        low, high = interval_of(means.mean(), resampled_runs(returns), margins)
        least, most = return_range(runs["env"].iloc[0])
        if least <= means.min() and means.max() <= most:  # a CSV may use a game's name for another
            low, high = max(low, least), min(high, most)
    figures = {"mean": means.mean(), "iqm": interquartile_mean(np.sort(means)), "ci_low": low, "ci_high": high}
    rounded = {name: round(float(value), 12) + 0.0 for name, value in figures.items()}
    aids = ", ".join(dict.fromkeys(aid for own in runs["aids"] for aid in own.split(", ") if aid))
    return {"runs": len(returns), "eps_reached": runs["eps_reached"].min(), "aids": aids, "failed": 0, **rounded}
