"""How often a group's interval covers the true mean, on made-up runs: python benchmarks/group_coverage.py"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from robustbench_rl.results.statistics import Floats, describe_groups, interval_of, resampled_runs, unseen_margins

EPISODES = 20
Simulate = Callable[[np.random.Generator, int], Floats]  # [runs, EPISODES], with a true mean of 0

CASES: dict[str, Simulate] = {
    "Runs differ most": lambda rng, runs: rng.normal(0, 3, (runs, 1)) + rng.normal(0, 1, (runs, EPISODES)),
    "Episodes differ most": lambda rng, runs: rng.normal(0, 1, (runs, 1)) + rng.normal(0, 5, (runs, EPISODES)),
    "Levels differ most": lambda rng, runs: rng.normal(0, 0.3, (runs, 1)) + rng.normal(0, 5, EPISODES),
    "Won or lost": lambda rng, runs: np.where(rng.random((runs, EPISODES)) < rng.beta(4, 1, (runs, 1)), 0.2, -0.8),
    "One run in five fails": lambda rng, runs: (
        np.where(rng.random((runs, 1)) < 0.2, -32, 8) + rng.normal(0, 2, (runs, EPISODES))
    ),
}


def coverage(simulate: Simulate, runs: int, trials: int) -> float:
    rng, covered = np.random.default_rng(0), 0
    for _ in range(trials):
        returns = simulate(rng, runs)
        own = describe_groups(pd.Series(returns.ravel()), pd.Series(np.arange(runs).repeat(EPISODES)))
        margins = unseen_margins(*own[["mean", "ci_low", "ci_high"]].to_numpy().T)
        low, high = interval_of(returns.mean(), resampled_runs(list(returns)), margins)
        covered += low <= 0 <= high
    return covered / trials


def main() -> None:
    for name, simulate in CASES.items():
        print(f"{name:22}", *(f"{runs:2} runs: {coverage(simulate, runs, 4000):4.0%}" for runs in (3, 5, 10)), sep="  ")


if __name__ == "__main__":
    main()
