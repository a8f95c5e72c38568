"""Models that are training seeds of one method, and that method's figures."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.leaderboard.columns import ROW
from robustbench_rl.leaderboard.statistics import Floats, interquartile_mean, interval_of, resampled_runs

log = logging.getLogger(__name__)

GROUP_COLUMNS = ("env", "group", "attack", "eps", "runs", "mean", "iqm", "ci_low", "ci_high")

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
    rows = pd.DataFrame(leaderboard).query("kind != 'rate'")
    ordered = episodes.sort_values("seed", kind="stable")
    returns, places = ordered["return"].to_numpy(), ordered.groupby(ROW).indices
    return rows.assign(returns=[returns[places[key]] for key in played_rows(rows).itertuples(index=False, name=None)])


def played_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Where each row's episodes are. One that sums up several attacks has those of the strongest."""
    sums_up = rows["strongest"] != ""
    return rows[ROW].assign(
        attack=rows["attack"].mask(sums_up, rows["strongest"]), eps=rows["eps"].mask(sums_up, rows["strongest_eps"])
    )


def describe_methods(rows: pd.DataFrame, group_of: Mapping[str, str]) -> pd.DataFrame:
    """`rows` are from `with_returns`. Besides GROUP_COLUMNS, it has what decides who is ranked together."""
    rows = rows.assign(group=rows["model"].map(group_of)).dropna(subset="group")
    for (env, group), own in rows.groupby(["env", "group"]):
        if own["protocol"].nunique() > 1:
            raise UsageError(
                f"The models of the group {group} played {env} under different protocols: with other seeds, step "
                "limits or units of eps. Evaluate them alike, or narrow the glob."
            )
    found, mixed = [], set[str]()
    for (env, group, eps, attack), own in rows.groupby(["env", "group", "eps", "attack"]):
        if own["cohort"].nunique() > 1:
            mixed.add(str(group))
            continue
        alike = own.iloc[0][["protocol", "cohort", "attacks", "eps_unit"]].to_dict()
        found.append(
            {"env": env, "group": group, "attack": attack, "eps": eps, **_figures(list(own["returns"])), **alike}
        )
    for group in sorted(mixed):
        log.warning(f"The models of the group {group} met different attacks, so it lacks some rows of worst.")
    return pd.DataFrame(found, columns=[*GROUP_COLUMNS, "protocol", "cohort", "attacks", "eps_unit"])


def _figures(runs: Sequence[Floats]) -> dict[str, Any]:
    """Each run counts once, whatever its number of episodes. One run says nothing of how training varies."""
    means = np.array([run.mean() for run in runs])
    low, high = interval_of(means.mean() + resampled_runs(runs)) if len(runs) > 1 else (np.nan, np.nan)
    figures = {"mean": means.mean(), "iqm": interquartile_mean(np.sort(means)), "ci_low": low, "ci_high": high}
    return {"runs": len(runs)} | {name: round(float(value), 12) + 0.0 for name, value in figures.items()}
