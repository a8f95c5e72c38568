"""At 20 episodes, the 95% interval covers the true mean, and on ordinary returns stays near a bootstrap's."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, episodes

from robustbench_rl.results.merging import merge
from robustbench_rl.results.sources import read_results
from robustbench_rl.results.statistics import describe_groups, outcomes_of
from robustbench_rl.results.summary import numbered, summarise

TRIALS = 400
# Two of its twenty returns are twice the others, and a resample that holds neither cannot know of them.
WITH_TWO_OUTLIERS = "breakout-ppo-liu", "none", 0


def intervals(samples, env):
    rows = episodes(*((f"m{at:04}", "pgd", 1, returns) for at, returns in enumerate(samples))).assign(env=env)
    return summarise(rows).query("attack == 'pgd'")[["ci_low", "ci_high"]].to_numpy().T


@pytest.mark.parametrize(
    ("env", "win", "noise", "loss"),
    [
        ("Catch", 1, 0, -1),
        ("PongNoFrameskip-v4", 19, 0.7, -21),
        ("Hopper-v2", 3500, 30, 300),
        ("Mine-v0", 1, 0, -1),
        ("Mine-v0", 50, 0, 0),
    ],
)
def test_games_that_are_sometimes_lost(env, win, noise, loss):
    rng = np.random.default_rng(0)
    for chance in (0.02, 0.05, 0.1, 0.15, 0.3, 0.5):
        low, high = intervals(
            np.where(rng.random((TRIALS, 20)) < chance, loss, rng.normal(win, noise, (TRIALS, 20))), env
        )
        truth = chance * loss + (1 - chance) * win
        assert ((low <= truth) & (truth <= high)).mean() >= 0.9, chance


@pytest.mark.parametrize("wins", [0, 1, 10, 19, 20])
def test_wins_and_losses_get_clopper_and_pearsons_interval(wins):
    exact = stats.binomtest(wins, 20).proportion_ci()
    (low,), (high,) = intervals([[1] * wins + [-1] * (20 - wins)], "Catch")
    assert (low, high) == pytest.approx((2 * exact.low - 1, 2 * exact.high - 1), abs=0.03)
    assert -1 <= low < high <= 1


def test_thousands_of_equal_returns_still_allow_for_a_failure():
    (low,), (high,) = intervals([[1] * 2000], "Catch")
    assert (low, high) == pytest.approx((2 * stats.binomtest(2000, 2000).proportion_ci().low - 1, 1))


@pytest.mark.parametrize(
    ("env", "mean", "deviation"),
    [("Mine-v0", 0, 1), ("Mine-v0", 1000, 10), ("Hopper-v2", 3000, 300), ("ALE/Pong-v5", 5, 4)],
)
def test_bell_shaped_returns_cost_at_most_half_as_much_again(env, mean, deviation):
    samples = np.random.default_rng(0).normal(mean, deviation, (TRIALS, 20))
    low, high = intervals(samples, env)
    plain = stats.bootstrap(
        (samples,), np.mean, axis=1, method="percentile", n_resamples=500, rng=0
    ).confidence_interval
    assert (high - low).mean() <= 1.5 * (plain.high - plain.low).mean()
    assert ((low <= mean) & (mean <= high)).mean() >= 0.93


def test_resamples_of_each_published_row():
    published = merge([read_results(folder) for folder in sorted(ROOT.glob("results/runs/*"))])
    rows = numbered(published.episodes)
    outcomes = outcomes_of(rows)

    def coverage(row, own, trials):
        """The share of resamples whose interval holds the mean, and of those that hold one of the two highest."""
        returns, groups = np.random.default_rng(0).choice(own["return"], 20 * trials), np.arange(trials).repeat(20)
        found = describe_groups(pd.Series(returns), pd.Series(groups), outcomes.loc[[row] * trials].reset_index())
        truth = own["return"].mean()
        covers = (found["ci_low"] <= truth + 1e-9) & (truth - 1e-9 <= found["ci_high"])
        return covers.mean(), np.isin(returns, own["return"].nlargest(2)).reshape(trials, 20).any(1).mean()

    # Many rows are equal, such as all those of Pong in which every point is lost.
    alike = outcomes.assign(returns=rows.groupby("row")["return"].agg(tuple)).duplicated()
    for row, own in rows[~rows["row"].map(alike)].groupby("row"):
        share, could_know = coverage(row, own, 200)
        if share < 0.94:  # so few trials cannot tell this from 0.9
            share, could_know = coverage(row, own, 4000)
        cell = tuple(own.iloc[0][["model", "attack", "eps"]])
        assert share >= (could_know if cell == WITH_TWO_OUTLIERS else 0.9), cell
