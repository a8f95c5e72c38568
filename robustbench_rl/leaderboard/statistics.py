"""Statistics of many groups of returns at once. No result depends on the order of the rows."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]

RESAMPLES = 2000
NORMAL_95 = 1.959964
_MOST_BOOTSTRAPPED = 1000  # values in a group; beyond that the mean is as good as normal
_GROUPS_AT_ONCE = 2000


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
    # A value counts by the part of its rank that lies between the quartiles.
    inside = np.diff(np.clip(np.arange(size + 1), size / 4, 3 * size / 4))
    iqm = (rows * inside).sum(1) / (size / 2)
    sem = rows.std(1, ddof=1) / size**0.5 if size > 1 else mean * np.nan
    if 1 < size <= _MOST_BOOTSTRAPPED:
        low, high = mean + _bootstrap(rows - mean[:, None])
    else:
        low, high = mean - NORMAL_95 * sem, mean + NORMAL_95 * sem
    return np.stack([mean, sem, low, high, iqm], 1).round(12) + 0.0  # adding 0 turns -0 into 0


def _bootstrap(rows: Floats) -> Floats:
    """[2, groups]: the percentile interval of each row's mean. Groups of one size share their resamples."""
    size = rows.shape[1]
    picks = np.random.default_rng(0).integers(size, size=(RESAMPLES, size)) + size * np.arange(RESAMPLES)[:, None]
    weights = np.bincount(picks.ravel(), minlength=RESAMPLES * size).reshape(RESAMPLES, size).T / size
    tail = RESAMPLES // 40
    parts = np.split(rows, range(_GROUPS_AT_ONCE, len(rows), _GROUPS_AT_ONCE))
    return np.concatenate([np.sort(part @ weights)[:, [tail - 1, -tail]] for part in parts]).T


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
