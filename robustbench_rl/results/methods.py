"""From merged results to a leaderboard with its groups, their pairs and the scores across games."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd

from robustbench_rl.results.groups import describe_methods, refuse_copies, with_returns
from robustbench_rl.results.pairs import compare_methods
from robustbench_rl.results.schema import GROUPS, PAIRS, REMARKS, SCORES
from robustbench_rl.results.scores import across_games
from robustbench_rl.results.sources import Results

log = logging.getLogger(__name__)

Failures = Mapping[tuple[str, str], int]  # how many runs failed, by game and group


def with_groups(
    results: Results,
    leaderboard: pd.DataFrame,
    group_of: Mapping[str, str],
    failures: Failures,
    method_of: Mapping[str, str],
) -> pd.DataFrame:
    """The same leaderboard, with the rows of groups.csv, pairs.csv and scores.csv in its attrs.

    `method_of` names models that share a score across games, and are no group within a game.
    """
    rows = with_returns(leaderboard, results.episodes)
    refuse_copies(rows, group_of, results.provenance)
    groups, reasons = describe_methods(rows, group_of)
    for reason in reasons:
        log.warning(reason)
    order = {group: at for at, group in enumerate(dict.fromkeys(group_of.values()))}
    groups = _with_failures(groups, failures).sort_values("group", key=lambda names: names.map(order), kind="stable")
    whole = rows[~rows["model"].map(group_of).isin([group for _, group in failures])]
    leaderboard.attrs[GROUPS] = groups.to_dict("records")
    leaderboard.attrs[PAIRS] = compare_methods(groups, rows, group_of).to_dict("records")
    leaderboard.attrs[REMARKS] = [*leaderboard.attrs[REMARKS], *reasons]
    leaderboard.attrs[SCORES] = across_games(whole, results.episodes, {**method_of, **group_of}).to_dict("records")
    return leaderboard


def _with_failures(groups: pd.DataFrame, failures: Failures) -> pd.DataFrame:
    """A method with a failed run keeps its rows, without figures: the mean of the other runs would flatter it."""
    for (env, group), failed in failures.items():
        on_game = groups["env"] == env
        own, blank = on_game & (groups["group"] == group), dict.fromkeys(("mean", "iqm", "ci_low", "ci_high"), np.nan)
        rows = groups[own]
        if rows.empty:
            rows = (
                groups[on_game]
                .drop_duplicates(["attack", "eps"])
                .assign(group=group, runs=0, aids="", eps_reached=np.nan)
            )
        groups = pd.concat(
            [groups[~own], rows.assign(runs=rows["runs"] + failed, failed=failed, **blank)], ignore_index=True
        )
    return groups
