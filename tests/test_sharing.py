"""How a plan's cells become jobs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CPU

import robustbench_rl as rb
from robustbench_rl.attacks.registry import resolve_attacks
from robustbench_rl.evaluation.execute import share_out
from robustbench_rl.evaluation.plan import Request, plan_attacks
from robustbench_rl.specs.evaluation import EvalSettings
from robustbench_rl.threats.registry import resolve_threat


def cells_of(name, grid, **settings):
    return plan_attacks(
        [rb.load_model(name)],
        [Request(resolve_threat(), resolve_attacks(["pgd"]))],
        grid,
        EvalSettings(**settings),
        CPU,
    ).cells


@given(st.sets(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 30), st.integers(1, 20))
def test_each_episode_is_in_one_job(grid, episodes, workers):
    cells = cells_of("catch-dqn", sorted(grid), episodes=episodes)
    jobs = share_out(cells.items(), workers)
    played = [(cell._replace(eps=eps), seed) for cell, job in jobs for eps in job.grid for seed in job.seeds]
    assert sorted(played) == sorted((cell, seed) for cell in cells for seed in range(episodes))


@pytest.mark.parametrize(("cache", "episodes"), [(True, [20, 20]), (False, [10, 10, 10, 10])])
def test_two_workers_do_not_both_fill_the_same_cache(cache, episodes):
    jobs = share_out(cells_of("pong-dqn", [10], cache=cache).items(), workers=2)
    assert [job.episodes for _, job in jobs] == episodes
