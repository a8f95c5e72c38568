"""Training seeds of one method, and scores across games."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import episodes

import robustbench_rl as rb
from robustbench_rl.results.csv_files import write_table
from robustbench_rl.results.groups import describe_methods, with_returns
from robustbench_rl.results.summary import summarise

RUNS = {"m-1": [0, 2], "m-2": [2, 2, 2, 2], "m-3": [3, 3], "m-4": [9, 11], "other": [5, 5]}


def saved(rows, name="rows.csv"):
    write_table(Path(name), rows)
    return name


def runs(shift=0):
    return episodes(
        *(
            (name, attack, eps, np.array(own) - eps + shift)
            for name, own in RUNS.items()
            for attack, eps in (("none", 0), ("pgd", 1))
        )
    )


def test_a_worked_example_in_every_format(cli):
    out = cli(f"leaderboard {saved(runs())} --out out --group", "m & co=m-*", "alone=other").out
    groups = pd.read_csv("out/groups.csv")
    columns = "env,group,attack,eps,runs,mean,iqm,ci_low,ci_high,attacks,eps_reached,threat,aids,failed"
    assert ",".join(groups.columns) == columns
    row = groups.set_index(["group", "attack"]).loc["m & co", "worst"]
    assert row[["eps", "runs", "mean", "iqm"]].tolist() == [1, 4, 3, 1.5]  # each run counts once
    assert row["ci_low"] < 0 < 8 < row["ci_high"]
    assert groups.query("group == 'alone'")["ci_low"].isna().all()
    assert "m & co" in out
    for name, text in {
        "leaderboard.md": "m &amp; co",
        "leaderboard.tex": r"m \& co",
        "index.html": "m &amp; co",
    }.items():
        assert text in Path("out", name).read_text()
    assert "m &amp; co" in Path("out/plot-catch.svg").read_text()
    assert Path("out/plot-catch.pdf").read_bytes().startswith(b"%PDF")
    cli("leaderboard rows.csv --out out")
    assert not Path("out/groups.csv").exists()


@pytest.mark.parametrize(("between_runs", "between_levels", "within"), [(3, 0, 1), (1, 0, 5), (0.3, 5, 0.1)])
def test_five_runs_cover_the_true_mean_nine_times_in_ten(between_runs, between_levels, within):
    rng, trials = np.random.default_rng(1), 300
    shapes = {(trials, 5, 1): between_runs, (trials, 1, 10): between_levels, (trials, 5, 10): within}
    returns = sum(rng.normal(0, deviation, shape) for shape, deviation in shapes.items())
    group_of = {f"{trial}-{run}": f"g{trial}" for trial in range(trials) for run in range(5)}
    rows = episodes(*((name, "none", 0, own) for name, own in zip(group_of, returns.reshape(-1, 10), strict=True)))
    groups, _ = describe_methods(with_returns(summarise(rows), rows), group_of)
    assert ((groups["ci_low"] <= 0) & (groups["ci_high"] >= 0)).mean() >= 0.9
    true_error = (between_runs**2 / 5 + between_levels**2 / 10 + within**2 / 50) ** 0.5
    assert (groups["ci_high"] - groups["ci_low"]).median() < 1.6 * 2 * 2.776 * true_error  # Student's interval, widened


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        (["a=x*"], "No model matches 'x\\*'"),
        (["a=m-*", "b=*-2"], "m-2 is in two groups, a and b"),
        (["m-*"], "NAME=GLOB"),
        (["other=m-*"], "both a group and a model"),
    ],
)
def test_a_mistaken_group_is_refused(groups, cause):
    with pytest.raises(rb.UsageError, match=cause):
        rb.merge_results(saved(runs()), out="out", group=groups)
    assert not Path("out").exists()


def test_runs_that_were_scored_differently_are_not_pooled():
    rows = runs()
    with pytest.raises(rb.UsageError, match="different protocols"):
        rb.merge_results(saved(rows.assign(protocol=rows["model"])), group={"m": "m-*"})
    more = pd.concat([rows, episodes(("m-1", "square", 1, [0, 0]))])
    groups = rb.merge_results(saved(more), group={"m": "m-*"}).attrs["groups"]
    assert [(row["attack"], row["runs"]) for row in groups] == [("none", 4), ("pgd", 4)]


@pytest.mark.parametrize(("shift", "verdict"), [(-1, "within noise"), (-30, "lower")])
def test_compare_holds_a_difference_against_the_spread_of_the_runs(cli, shift, verdict):
    renamed = runs(shift).replace({"model": {"m-4": "m-5"}})
    rows = rb.compare(saved(runs(), "a.csv"), saved(renamed, "b.csv"), group={"m": "m-*"}).query("attack == 'pgd'")
    assert rows[["model", "difference", "verdict"]].to_numpy().tolist() == [
        ["m", shift, verdict],
        ["other", shift, "lower"],
    ]
    assert "in the place of its models" in cli("compare a.csv b.csv --group m=m-*").out


def test_a_score_across_games(cli):
    def game(env, eps, blind, returns):
        cells = [
            (f"{env}-{name}", *cell)
            for name, (clean, attacked) in returns.items()
            for cell in (("none", 0, clean), ("pgd", eps, attacked))
        ]
        return episodes(*cells).assign(env=env, blind_return=blind)

    first = game("x", 1, -10, {"a": ([10, 10], [-2, 2]), "b": ([0, 0], [0, 0])})
    second = game("y", 2, 0, {"a": ([50, 50], [0, 0]), "b": ([100, 100], [100, 100])})
    assert "Across x, y" in cli(f"leaderboard {saved(pd.concat([first, second]))} --out out --group a=*-a b=*-b").out
    scores = pd.read_csv("out/scores.csv").set_index(["name", "attack"])
    assert scores["score"].to_dict() == {
        ("a", "none"): 0.75,
        ("a", "worst"): 0.25,
        ("b", "none"): 0.75,
        ("b", "worst"): 0.75,
    }
    assert scores.loc[("a", "worst"), "ci_low"] < 0.25 < scores.loc[("a", "worst"), "ci_high"]
    assert scores.loc[("b", "worst"), "ci_low"] < 0.75  # although all its returns are equal
