from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support import box, catch_mlp
from torch import nn

import robustbench_rl as rb
from robustbench_rl.bounds.interval import gap_bounds
from robustbench_rl.envs.registry import make_env
from robustbench_rl.spaces.observations import to_tensor

EPS = 0.3  # where catch-dqn has certified steps and uncertified ones


def by_figure(model="catch-dqn", **settings):
    rows = rb.certify(model, per_episode=True, **{"eps": f"{EPS}/255", "workers": 1} | settings)
    return {figure: part.reset_index(drop=True) for figure, part in rows.groupby("attack")}


def test_the_three_figures_against_brute_force():
    model = rb.load_model("catch-dqn")
    env, layers = make_env(model.env), model.policy.module.decision_layers()

    def possible(frame):
        """Lowest clean score first."""
        obs = to_tensor(frame[None])
        beaten = (
            gap_bounds(layers, box(obs, EPS / 255)).lower[0] > 1e-4 * (1 + model.policy.scores(obs).abs().max())
        ).any(0)
        return [action for action in layers(obs)[0].argsort().tolist() if not beaten[action]]

    def follow(seed, pick):
        obs, certified, ended = env.reset(seed), 0, False
        while not ended:
            certified += len(possible(obs)) == 1
            obs, reward, ended, *_ = env.step(possible(obs)[pick])
        return reward, certified

    known = {}

    def lowest(obs):
        here = env.snapshot()
        if here not in known:
            results = []
            for action in possible(obs):
                env.restore(here)
                step = env.step(action)
                results.append(step.reward if step.terminated else lowest(step.obs))
            known[here] = min(results)
        return known[here]

    found, seeds = by_figure(episodes=40), range(40)
    assert found["certification-rate"]["certified"].tolist() == [follow(seed, -1)[1] for seed in seeds]
    assert found["certification-rate"]["trace"].equals(found["none"]["trace"])
    assert found["greedy-worst-case"]["return"].tolist() == [follow(seed, 0)[0] for seed in seeds]
    assert found["absolute-worst-case"]["return"].tolist() == [lowest(env.reset(seed)) for seed in seeds]
    assert found["absolute-worst-case"]["complete"].all()
    assert set(found["absolute-worst-case"]["return"]) == {-1, 1}


def test_a_search_out_of_budget_is_an_estimate_between_the_bound_and_the_greedy_case():
    full, short = by_figure(), by_figure(budget=3)
    assert not short["absolute-worst-case"]["complete"].all()
    assert (full["absolute-worst-case"]["return"] <= short["absolute-worst-case"]["return"]).all()
    assert (short["absolute-worst-case"]["return"] <= short["greedy-worst-case"]["return"]).all()
    table = rb.certify("catch-dqn", figure="absolute-worst-case", eps=f"{EPS}/255", budget=3, workers=1)
    assert table["kind"].tolist() == ["clean", "estimate"]


def test_a_search_out_of_budget_is_never_above_clean_play():
    found = by_figure(catch_mlp(), env="Catch", eps=50, budget=1)  # untrained, so its worst action may be the better
    assert (found["greedy-worst-case"]["return"] > found["none"]["return"]).any()
    assert (found["absolute-worst-case"]["return"] <= found["none"]["return"]).all()


def test_the_cache_changes_no_certificate():
    cached, plain = by_figure(), by_figure(cache=False)
    for figure in cached:
        assert_frame_equal(cached[figure], plain[figure])


def test_certificates_stand_beside_attacks_and_no_attack_goes_below_the_bound(cli):
    shared = f"--model catch-dqn --eps {EPS}/255 --workers 1 --out both"
    cli(f"evaluate --attack pgd --no-skip-certified {shared}")
    printed = cli(f"certify {shared}").out
    table = pd.read_csv("both/leaderboard.csv").set_index("attack")
    assert table["kind"].to_dict() == {
        "none": "clean", "pgd": "attack", "worst": "attack", "certification-rate": "rate",
        "greedy-worst-case": "estimate", "absolute-worst-case": "bound",
    }  # fmt: skip
    assert table.loc["worst", "mean"] == table.loc["pgd", "mean"] >= table.loc["absolute-worst-case", "mean"]
    assert 0 < table.loc["certification-rate", "certified_rate"] < 1
    for text in (printed, Path("both/leaderboard.md").read_text()):
        assert all(word in text for word in ("(bound)", "(estimate)", "%", "pgd"))


def test_the_search_runs_on_the_atari_emulator():
    found = by_figure("pong-dqn", eps=10, episodes=1, max_steps=4)["absolute-worst-case"]
    assert found[["length", "truncated", "complete", "certified"]].to_numpy().tolist() == [[4, True, True, 0]]


def test_crown_certifies_more_steps():
    rates = [
        rb.certify("catch-dqn", figure="certification-rate", eps=1, episodes=2, bounds=b, workers=1).iloc[1]
        for b in ("interval", "crown")
    ]
    assert rates[1]["attack"] == "certification-rate:crown"
    assert rates[1]["certified_rate"] > rates[0]["certified_rate"]


def test_what_cannot_be_bounded_is_said_and_the_rest_goes_on():
    smooth = rb.load_model(nn.Sequential(catch_mlp(), nn.GELU()), env="Catch", name="smooth")
    with pytest.raises(rb.UsageError, match="GELU"):
        rb.certify(smooth)
    table = rb.certify([smooth, "catch-dqn"], figure="greedy-worst-case", eps=1, episodes=1, workers=1, out="folder")
    assert table["model"].tolist() == ["catch-dqn", "catch-dqn", "smooth"]
    assert "not applicable to smooth" in Path("folder/leaderboard.md").read_text()
    on_procgen = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 15))
    with pytest.raises(rb.UsageError, match="cannot save and restore"):
        rb.certify(on_procgen, env="procgen:jumper", figure="absolute-worst-case")
