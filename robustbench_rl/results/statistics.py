"""Statistics of many groups of returns at once. No result depends on the order of the rows."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from robustbench_rl.envs.names import game
from robustbench_rl.envs.rewards import return_range
from robustbench_rl.results.schema import CLEAN, PLAYER

Floats = NDArray[np.float64]

RESAMPLES = 2000
NORMAL_95 = 1.959964
_MOST_BOOTSTRAPPED = 1000  # values in a group; beyond that the mean is as good as normal
_GROUPS_AT_ONCE = 2000
_ENDS_95 = [RESAMPLES // 40 - 1, -RESAMPLES // 40]  # among the sorted resamples
_USUAL_EXTREME = 2.5  # standard deviations from the mean, for an unseen return where the seen ones are spread out
# Returns are bunched if their spread is under the first share of the way to a failure, and spread out over the second.
_BUNCHED, _SPREAD_OUT = 0.05, 0.07
_OUTCOMES = ["least", "most", "failure", "success"]
_ROBOTS = ("hopper", "walker2d", "halfcheetah", "ant")  # one that falls at once scores about 0


def describe_groups(
    values: "pd.Series[float]", groups: "pd.Series[int]", outcomes: pd.DataFrame | None = None
) -> pd.DataFrame:
    """For each group: its size, mean, standard error, 95% interval of the mean, and interquartile mean.

    For returns, `outcomes` says what each group's game allows; see `outcomes_of`. Differences have none.
    """
    order = np.lexsort((values.to_numpy(), groups.to_numpy()))
    ordered = values.to_numpy(np.float64)[order]
    names, starts, sizes = np.unique(groups.to_numpy()[order], return_index=True, return_counts=True)
    possible = None if outcomes is None else outcomes.loc[names, _OUTCOMES].to_numpy(np.float64)
    table = np.full((len(names), 5), np.nan)
    for size in np.unique(sizes).tolist():
        members = np.flatnonzero(sizes == size)
        rows = ordered[starts[members, None] + np.arange(size)]
        table[members] = _describe(rows, None if possible is None else possible[members])
    return pd.DataFrame(table, names, ["mean", "sem", "ci_low", "ci_high", "iqm"]).assign(episodes=sizes)


def _describe(rows: Floats, outcomes: Floats | None) -> Floats:
    """`rows` is [groups, size], each row rising."""
    size, mean = rows.shape[1], rows.mean(1)
    if size == 1:
        sem = low = high = mean * np.nan
    else:
        sem = rows.std(1, ddof=1) / size**0.5
        low, high = mean + _interval(rows - mean[:, None], _unseen_extremes(rows, outcomes) - mean)
    return np.stack([mean, sem, low, high, interquartile_mean(rows)], 1).round(12) + 0.0  # adding 0 turns -0 into 0


def _unseen_extremes(rows: Floats, outcomes: Floats | None) -> Floats:
    """[2, groups]: the lowest and the highest value that the interval allows a further episode to have.

    Returns that are bunched together say nothing of how far a rare episode falls, so there it is an outright failure.
    """
    mean, deviation = rows.mean(1), rows.std(1, ddof=1)
    low, high = mean - _USUAL_EXTREME * deviation, mean + _USUAL_EXTREME * deviation
    if outcomes is not None:
        least, most, failure, success = outcomes.T
        middle_half = rows[:, 3 * rows.shape[1] // 4] - rows[:, (rows.shape[1] - 1) // 4]
        spread = np.minimum(deviation, 2 * middle_half)
        # With nothing else to go by, equal returns could fail as far below 0 as they are above it.
        guess = np.where(middle_half > 0, 0, np.where(mean == 0, 1, 2 * np.abs(mean)))
        unknown = ~(np.fmax(success, mean) > np.fmin(failure, mean))
        failure = np.where(np.isnan(failure) | unknown, mean - guess, failure)
        success = np.where(np.isnan(success) | unknown, mean + guess, success)
        low += _bunched(spread, mean - failure) * np.minimum(failure - low, 0)
        high += _bunched(spread, success - mean) * np.maximum(success - high, 0)
        low, high = np.maximum(low, least), np.minimum(high, most)
    return np.stack([np.minimum(low, rows[:, 0]), np.maximum(high, rows[:, -1])])


def _bunched(spread: Floats, distance: Floats) -> Floats:
    """How bunched returns are: from 1 if they are nearly equal to 0 if they are spread out."""
    return np.interp(spread / np.maximum(distance, 1e-12), [_BUNCHED, _SPREAD_OUT], [1, 0])


def _interval(centred: Floats, extremes: Floats) -> Floats:
    """[2, groups]: a Bayesian bootstrap of each row with one more value, its low or its high extreme.

    That is Gaffke's bound (2005). On episodes that are won or lost, it is Clopper and Pearson's interval.
    """
    size = centred.shape[1]
    if size > _MOST_BOOTSTRAPPED:
        usual = NORMAL_95 * centred.std(1, ddof=1) / size**0.5
        return np.sign(extremes) * np.hypot(usual, extremes * (1 - 0.025 ** (1 / size)))
    weights, ends = _dirichlet_weights(size + 1), np.empty_like(extremes)
    for start in range(0, len(centred), _GROUPS_AT_ONCE):
        part = slice(start, start + _GROUPS_AT_ONCE)
        seen = centred[part] @ weights[:-1]
        for side, rank in enumerate(_ENDS_95):
            ends[side, part] = np.partition(seen + extremes[side, part, None] * weights[-1], rank)[:, rank]
    return ends


@lru_cache(maxsize=32)
def _dirichlet_weights(size: int) -> Floats:
    """[size, RESAMPLES]. The last value's weights are evenly spaced quantiles, since it may decide an end alone."""
    last = 1 - ((np.arange(RESAMPLES) + 0.5) / RESAMPLES) ** (1 / (size - 1))
    return np.vstack([np.random.default_rng(0).dirichlet(np.ones(size - 1), RESAMPLES).T * (1 - last), last])


def interquartile_mean(rising: Floats) -> Floats:
    """The mean of the middle half, along the last axis. A value that straddles a quartile counts in part."""
    size = rising.shape[-1]
    inside = np.diff(np.clip(np.arange(size + 1), size / 4, 3 * size / 4))
    return (rising * inside).sum(-1) / (size / 2)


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


def unseen_margins(means: Floats, lows: Floats, highs: Floats) -> Floats:
    """[2]: how far below and above the mean over some runs their own intervals reach, taken together."""
    return np.nan_to_num([np.mean(means - lows), np.mean(highs - means)]) / len(means) ** 0.5


def interval_of(mean: float, deviations: Floats, least_margins: Floats) -> tuple[float, float]:
    """Resampling cannot show a failure that no episode met, so the interval reaches at least `least_margins`."""
    low, high = np.sort(deviations)[_ENDS_95].tolist()
    return mean + min(low, -least_margins[0]), mean + max(high, least_margins[1])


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


def outcomes_of(episodes: pd.DataFrame) -> pd.DataFrame:
    """For each `row`: the game's `least` and `most` return, and that of a `failure` and of a `success`.

    Where the game's range is open, a failure scores as blind play does at its worst, but at most 0. A success scores as
    the agent's best clean episode does. Either is NaN if the results do not tell.
    """
    rows = episodes.drop_duplicates("row").set_index("row")[PLAYER]
    envs = rows["env"].unique()
    ranges = pd.DataFrame(map(return_range, envs), envs, ["least", "most"], dtype="float64")
    clean = episodes[episodes["attack"] == CLEAN].groupby(PLAYER)
    seen = pd.DataFrame(
        {
            "failure": clean[["blind_return", "random_return"]].min().astype("float64").min(axis=1).clip(upper=0),
            "success": clean["return"].max(),
        }
    )
    found = rows.join(ranges, on="env").join(seen, on=PLAYER)
    is_robot = found["env"].isin([env for env in envs if game(env) in _ROBOTS])
    failure = found["failure"].mask(is_robot & found["failure"].isna(), 0)
    return found[["least", "most"]].assign(
        failure=found["least"].where(np.isfinite(found["least"]), failure),
        success=found["most"].where(np.isfinite(found["most"]), found["success"]),
    )
