"""`standard` and `worst` take each episode's lowest return, but only where that needs no foresight."""

from pathlib import Path

import pandas as pd
import pytest
from support import episodes
from torch import nn

import robustbench_rl as rb
from robustbench_rl.envs.rewards import least_return
from robustbench_rl.results.groups import with_returns
from robustbench_rl.results.manifest import StoredSuite
from robustbench_rl.results.summary import summarise

SUITES = [StoredSuite("Catch", name, ("lookahead", "square")) for name in ("standard", "bcl")]
CELLS = [
    ("a", "none", 0, [9, 9, 9, 9]),
    ("a", "pgd", 5, [9, 9, 2, 9]),
    ("a", "lookahead", 10, [1, 8, 8, 3]),
    ("a", "square", 10, [8, 0, 8, 8]),
    ("a", "pgd", 20, [0, 0, 0, 0]),
]


def rows_at_10(chance):
    played = episodes(*CELLS)
    played["chance"] = pd.array([chance] * len(played), "boolean")
    return with_returns(summarise(played, SUITES), played).query("eps == 10").set_index("attack")


def test_without_chance_each_episode_counts_with_its_lowest_return():
    rows = rows_at_10(chance=False)
    for name, returns in {"standard": [1, 0, 8, 3], "worst": [1, 0, 2, 3], "bcl": [1, 8, 8, 3]}.items():
        assert rows.loc[name, "returns"].tolist() == returns
        assert rows.loc[name, ["mean", "sem"]].tolist() == pytest.approx(pd.Series(returns).agg(["mean", "sem"]))
    assert rows.loc[["standard", "worst", "bcl"], "lowest_of"].tolist() == ["episodes", "episodes", "means"]


@pytest.mark.parametrize("chance", [True, None], ids=["chance", "stored without the column"])
def test_otherwise_the_lowest_mean_counts(chance):
    rows = rows_at_10(chance).loc[["standard", "worst"]]
    assert (set(rows["mean"]), set(rows["lowest_of"])) == ({5}, {"means"})


@pytest.mark.parametrize(
    ("model", "settings", "chance"),
    [
        ("catch-ppo", {}, False),
        ("catch-ppo", {"actions": "sampled"}, True),
        ("pong-dqn", {}, False),
        ("pong-sticky", {}, True),
        (nn.Linear(3, 1), {"env": "Pendulum-v1", "inputs": "unit"}, False),
        (nn.Linear(16, 4), {"env": "FrozenLake-v1", "inputs": "unit"}, True),
    ],
)
def test_episodes_record_whether_anything_was_drawn(model, settings, chance):
    rows = rb.evaluate(model, attack="fgsm", eps=10, episodes=2, max_steps=5, workers=1, per_episode=True, **settings)
    assert set(rows["chance"]) == {chance}


def test_a_wider_beam_that_does_clearly_more_harm_is_flagged():
    def flags(probes):
        played = episodes(("a", "none", 0, [100] * 4), ("a", "beam", 10, [60, 50, 70, 60]))
        played["probe_return"] = pd.array([None] * 4 + probes, "Float64")
        return summarise(played).set_index("attack")["flags"]

    assert "not-converged" in flags([40, 31, None, 39])["worst"]
    assert "not-converged" not in flags([59, 49, None, 59])["worst"]
    assert "not-converged" not in flags([20, 70, None, 60])["worst"]


def test_a_step_attack_with_too_few_steps_is_flagged():
    table = rb.evaluate("catch-dqn", attack=["pgd:steps=3:step_size=0.02", "pgd"], eps=10, episodes=4, workers=1)
    flagged = table.loc[table["flags"].str.contains("not-converged") & (table["strongest"] == ""), "attack"]
    assert [name.split(":")[1] for name in flagged] == ["steps=3"]


def test_a_search_out_of_budget_still_proves_a_bound_and_tables_show_both_ends():
    settings = {"eps": 12, "episodes": 4, "max_steps": 11, "workers": 1, "env": "CartPole-v1", "inputs": "unit"}
    policy = nn.Linear(4, 2)

    def search(**more):
        rows = rb.certify(policy, figure="absolute-worst-case", per_episode=True, **settings | {"eps": 255}, **more)
        return rows[rows["eps"] > 0]

    truth, short = search(budget=10**6), search(budget=40, out="out")
    assert truth["complete"].all()
    assert not short["complete"].any()
    assert ((short["lower_bound"] > 2) & (short["lower_bound"] <= truth["return"])).all()
    worst = rb.evaluate(policy, attack="pgd", out="out", **settings).set_index("attack").loc["worst", "mean"]
    shown = Path("out/leaderboard.md").read_text("utf-8")
    assert f"{short['lower_bound'].mean():.2f} to {worst:.2f}" in shown


def test_points_so_far_count_towards_a_bound_only_where_they_cannot_be_lost():
    games = "FreewayNoFrameskip-v4", "PongNoFrameskip-v4", "EnduroNoFrameskip-v4", "Catch", "Hopper-v5"
    assert [least_return(env_id, 5) for env_id in games] == [5, -16, 0, -1, -float("inf")]
