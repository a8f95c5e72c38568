"""Statistics of many groups of returns at once. No result depends on the order of the rows."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]

RESAMPLES = 2000
NORMAL_95 = 1.959964
_MOST_BOOTSTRAPPED = 1000  # values in a group; beyond that the mean is as good as normal
_GROUPS_AT_ONCE = 2000
_ENDS_95 = [RESAMPLES // 40 - 1, -RESAMPLES // 40]  # among the sorted resamples


def describe_groups(values: "pd.Series[float]", groups: "pd.Series[int]") -> pd.DataFrame:
    """For each group: its size, mean, standard error, 95% interval of the mean, and interquartile mean."""
    order = np.lexsort((values.to_numpy(), groups.to_numpy()))
    ordered = values.to_numpy(np.float64)[order]
    names, starts, sizes = np.unique(groups.to_numpy()[order], return_index=True, return_counts=True)
    table = np.full((len(names), 5), np.nan)
    for size in np.unique(sizes).tolist():
        members = np.flatnonzero(sizes == size)
        table[members] = _describe(ordered[starts[members, None] + np.arange(size)])
    return pd.DataFrame(table, names, ["mean", "sem", "ci_low", "ci_high", "iqm"]).assign(episodes=sizes)


def _describe(rows: Floats) -> Floats:
    """`rows` is [groups, size], each row rising."""
    size, mean = rows.shape[1], rows.mean(1)
    sem = rows.std(1, ddof=1) / size**0.5 if size > 1 else mean * np.nan
    if 1 < size <= _MOST_BOOTSTRAPPED:
        low, high = mean + _bootstrap(rows - mean[:, None])
    else:
        low, high = mean - NORMAL_95 * sem, mean + NORMAL_95 * sem
    return np.stack([mean, sem, low, high, interquartile_mean(rows)], 1).round(12) + 0.0  # adding 0 turns -0 into 0


def interquartile_mean(rising: Floats) -> Floats:
    """Along the last axis. A value counts by the part of its rank that lies between the quartiles."""
    size = rising.shape[-1]
    inside = np.diff(np.clip(np.arange(size + 1), size / 4, 3 * size / 4))
    return (rising * inside).sum(-1) / (size / 2)


def _bootstrap(rows: Floats) -> Floats:
    """[2, groups]: the percentile interval of each row's mean. Groups of one size share their resamples."""
    weights, parts = _resampling(rows.shape[1], 0), np.split(rows, range(_GROUPS_AT_ONCE, len(rows), _GROUPS_AT_ONCE))
    return np.concatenate([np.sort(part @ weights)[:, _ENDS_95] for part in parts]).T


@lru_cache(maxsize=32)
def _resampling(size: int, seed: int) -> Floats:
    """[size, RESAMPLES]: the weight of each value in each resample's mean."""
    picks = np.random.default_rng(seed).integers(size, size=(RESAMPLES, size)) + size * np.arange(RESAMPLES)[:, None]
    return np.bincount(picks.ravel(), minlength=RESAMPLES * size).reshape(RESAMPLES, size).T / size


def resampled_runs(runs: Sequence[Floats], stream: int = 0) -> Floats:
    """[RESAMPLES]: how far the mean over the runs moves when they are resampled, and then their episodes.

    Runs play the same seeds, so those of one length share their resamples. A bootstrap of few values is too narrow:
    it is widened by Bessel's correction, and by the ratio of Student's quantile to the normal one (Hesterberg, 2015).
    """
    from scipy.special import stdtrit  # slow to import

    means = np.array([_resampled_means(run, 2 * stream) for run in runs])
    deviations = (means * _resampling(len(runs), 2 * stream + 1)).sum(0) - np.mean([run.mean() for run in runs])
    count = len(runs) if len(runs) > 1 else len(runs[0])
    return deviations * (np.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.975) / NORMAL_95 if count > 1 else np.nan)


def _resampled_means(values: Floats, seed: int) -> Floats:
    if len(values) <= _MOST_BOOTSTRAPPED:
        return values @ _resampling(len(values), seed)
    return values.mean() + values.std() / len(values) ** 0.5 * np.random.default_rng(seed).standard_normal(RESAMPLES)


def interval_of(resamples: Floats) -> tuple[float, float]:
    low, high = np.sort(resamples)[_ENDS_95].tolist()
    return low, high


def paired_differences(first: pd.DataFrame, second: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """Second minus first on the seeds that both played, described for each row of `pairs`.

    `first` and `second` have the columns row, seed and return. `pairs` has first and second, which name rows.
    """
    before = first[["row", "seed", "return"]].set_axis(["first", "seed", "before"], axis=1)
    after = second[["row", "seed", "return"]].set_axis(["second", "seed", "after"], axis=1)
    both = pairs[["first", "second"]].assign(pair=pairs.index).merge(before).merge(after)
    return describe_groups(both["after"] - both["before"], both["pair"]).join(
        both.groupby("pair")[["before", "after"]].mean()
    )


def rank_range(low: Floats, high: Floats, peers: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """The best and worst rank among its peers that each row could hold. Rows whose intervals overlap are tied."""
    count = len(low)
    # Whole numbers in the order of (peers, value), so that one sorted array serves every group.
    codes = np.unique(np.concatenate([low, high]).round(9), return_inverse=True)[1] + np.tile(peers, 2) * 2 * count
    lows, highs = codes[:count], codes[count:]
    first, end = (np.searchsorted(np.sort(peers), peers, side) for side in ("left", "right"))
    above = end - np.searchsorted(np.sort(lows), highs, "right")
    below = np.searchsorted(np.sort(highs), lows, "left") - first
    return above + 1, end - first - below
