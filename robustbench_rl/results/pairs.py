"""Whether one method beats another: the difference of their means, and the chance that a run of one is the better."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from robustbench_rl.results.statistics import interval_of, resampled_runs, unseen_margins

PAIR_COLUMNS = ("env", "threat", "attack", "eps", "a", "b", "difference", "ci_low", "ci_high", "p_better")
_ALIKE = ["env", "threat", "attack", "eps", "protocol", "cohort"]


def compare_methods(groups: pd.DataFrame, rows: pd.DataFrame, group_of: Mapping[str, str]) -> pd.DataFrame:
    """A row for each two `groups` that met the same attacks. `rows` are from `with_returns`.

    `a` is the group that was named later, so that a baseline which comes first is always `b`.
    """
    order = {group: at for at, group in enumerate(dict.fromkeys(group_of.values()))}
    runs = dict(list(rows.assign(group=rows["model"].map(group_of)).groupby([*_ALIKE, "group"])))
    found = []
    for key, own in groups.groupby(_ALIKE):
        whole = {row.group: None if row.failed else runs[*key, row.group] for row in own.itertuples()}
        for b, a in combinations(sorted(whole, key=order.__getitem__), 2):
            found.append(dict(zip(_ALIKE, key, strict=True)) | {"a": a, "b": b} | dict(_figures(whole[a], whole[b])))
    return pd.DataFrame(found, columns=list(PAIR_COLUMNS))


def _figures(a: pd.DataFrame | None, b: pd.DataFrame | None) -> Iterator[tuple[str, Any]]:
    """Each side is resampled by itself, as in a group's interval. A method with a failed run has no figures."""
    if a is None or b is None:
        return
    ours, theirs = a["mean"].to_numpy(), b["mean"].to_numpy()
    yield "difference", round(difference := float(ours.mean() - theirs.mean()), 12) + 0.0
    yield "p_better", round(float((np.sign(ours[:, None] - theirs).mean() + 1) / 2), 12)
    if min(len(ours), len(theirs)) > 1:
        deviations = resampled_runs(list(a["returns"])) - resampled_runs(list(b["returns"]), stream=1)
        margins = (unseen_margins(*side[["mean", "ci_low", "ci_high"]].to_numpy().T) for side in (a, b))
        ends = interval_of(difference, deviations, np.hypot(next(margins), next(margins)[::-1]))
        yield from zip(("ci_low", "ci_high"), np.round(ends, 12), strict=True)
