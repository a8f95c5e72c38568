"""Figures that can be ranked: `worst`, cohorts, stored suites and quiet flags."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import episodes, episodes_in

import robustbench_rl as rb
from robustbench_rl.report.about import Origins
from robustbench_rl.results.csv_files import write_table
from robustbench_rl.results.sources import read_results
from robustbench_rl.results.summary import summarise

CELL = st.tuples(st.sampled_from("ab"), st.sampled_from(["pgd", "lookahead", "square"]), st.sampled_from([1, 2.5, 10]))
RETURNS = st.lists(st.integers(-21, 21), min_size=2, max_size=2)
QUICK = "--episodes 2 --workers 1"


def means(cells):
    table = summarise(episodes(("a", "none", 0, [21, 21]), *((*cell, returns) for cell, returns in cells.items())))
    return table.set_index(["model", "attack", "eps"])["mean"]


@given(st.dictionaries(CELL, RETURNS, min_size=1), CELL, RETURNS)
def test_worst_never_rises_with_eps_and_another_attack_improves_no_figure(cells, added, returns):
    before, after = means(cells), means({added: returns} | cells)
    for (model, eps), figure in before.xs("worst", level="attack").items():
        assert figure == min(sum(own) / 2 for (name, _, at), own in cells.items() if name == model and at <= eps)
    assert all(own.is_monotonic_decreasing for _, own in after.xs("worst", level="attack").groupby("model"))
    assert (after[before.index] <= before).all()


def test_worst_names_the_row_that_gave_it_and_compare_finds_its_episodes():
    cells = [("a", "lookahead", 5, [0, 2, 4]), ("a", "pgd", 10, [9, 9, 9])]
    write_table(Path("a.csv"), episodes(*cells))
    write_table(Path("b.csv"), episodes(("a", "lookahead", 5, [1, 3, 5]), cells[1]))
    row = rb.merge_results("a.csv").query("attack == 'worst' and eps == 10").iloc[0]
    assert row[["mean", "strongest", "strongest_eps", "attacks"]].tolist() == [2, "lookahead", 5, "lookahead, pgd"]
    row = rb.compare("a.csv", "b.csv").query("attack == 'worst' and eps == 10").iloc[0]
    assert row[["difference", "paired", "verdict"]].tolist() == [1, 3, "higher"]


def test_an_agent_that_met_fewer_attacks_is_shown_apart_with_the_reason(cli):
    strong = [
        (model, attack, 10, [value] * 2) for model, value in (("a", 1), ("b", 2)) for attack in ("lookahead", "pgd")
    ]
    write_table(Path("rows.csv"), episodes(*strong, ("lucky", "pgd", 10, [9, 9]), ("idle", "none", 0, [9, 9])))
    out = cli("leaderboard rows.csv --out out").out
    worst = pd.read_csv("out/leaderboard.csv").query("attack == 'worst'").set_index("model")
    assert worst["rank"].to_dict() == {"a": 2, "b": 1, "lucky": 1}
    assert worst.loc["a", "cohort"] == worst.loc["b", "cohort"] != worst.loc["lucky", "cohort"]
    for text in (out, *(Path("out", name).read_text() for name in ("leaderboard.md", "leaderboard.tex", "index.html"))):
        assert "not attacked with lookahead at 10" in text
        assert "no attack was run" in text
        assert re.findall(r"\b(b|lucky|idle)\b", re.sub("</?b>", "", text).partition("Catch")[2])[0] == "b"
    bold = re.findall(r"textbf\{([\d.]+)", Path("out/leaderboard.tex").read_text())
    assert bold[0] == "2.00"
    assert "1.00" not in bold


def test_a_folder_remembers_what_its_suite_held(cli, monkeypatch):
    cli(f"evaluate --model catch-dqn catch-ppo --attack standard --eps 1 --out old {QUICK}")
    grown = {"standard": ("lookahead", "square", "pgd", "rollout", "fgsm")}
    monkeypatch.setattr("robustbench_rl.evaluation.plan.suites_under", lambda threat, space: grown)
    cli(f"evaluate --model catch-dqn --attack standard --eps 1 --out new {QUICK}")
    assert "standard" not in set(rb.merge_results("new")["attack"])
    cli(f"evaluate --model catch-dqn --attack fgsm --eps 1 --out old {QUICK}")
    rows = rb.merge_results("old", out="merged").query("attack == 'standard'")
    assert rows["attacks"].tolist() == ["fgsm, lookahead, pgd, rollout, square", "lookahead, pgd, rollout, square"]
    assert rows["cohort"].nunique() == 2
    assert rb.merge_results("merged").query("attack == 'standard'")["attacks"].equals(rows["attacks"])


def test_the_games_own_limit_is_no_cut(cli):
    assert "cut" not in cli(f"evaluate --model cartpole-muzero --search direct --attack none --out own {QUICK}").out
    assert episodes_in("own")["truncated"].all()
    assert "cut-off" in cli(f"evaluate --model cartpole-muzero --attack none --max-steps 9 --out ours {QUICK}").out


def test_older_rows_that_repeat_their_actions_are_not_few_games():
    rows = episodes(("a", "none", 0, range(12)), ("a", "pgd", 9, [0] * 12), ("b", "pgd", 9, [0] * 3))
    assert summarise(rows).query("attack == 'pgd'")["flags"].tolist() == ["few-games", "few-games"]
    assert summarise(rows.assign(game="unknown")).query("attack == 'pgd'")["flags"].tolist() == ["", "few-games"]


@pytest.mark.parametrize(
    "line",
    [
        "evaluate --model mine=catch-muzero --search direct --attack fgsm pgd:steps=2 --eps 9 20 --seed 7",
        "evaluate --model agent.py:make --env CartPole-v1 --inputs raw --eps-unit raw --eps 0.1 --actions sampled "
        "--max-steps 4",
        "certify --model catch-dqn-bcl --eps 25 --budget 50 --max-steps 30",
    ],
)
def test_each_rows_command_repeats_it(cli, line):
    Path("agent.py").write_text("from torch import nn\ndef make():\n    return nn.Linear(4, 2)\n")
    cli(f"{line} --out first {QUICK}")
    results = read_results(Path("first"))
    rows = results.leaderboard().to_dict("records")
    commands = {Origins(results.provenance).command(row): row for row in rows[:2] + rows[-2:]}
    for at, (command, row) in enumerate(commands.items()):
        cli("", *shlex.split(command.removeprefix("robustbench-rl ")), "--workers=1", f"--out={at}")
        again = pd.read_csv(f"{at}/leaderboard.csv").iloc[-1]
        assert again[["protocol", "mean", "flip_rate"]].tolist() == [
            row["protocol"],
            row["mean"],
            pytest.approx(row["flip_rate"]),
        ]


def test_results_hold_no_folder_of_this_machine(cli, tmp_path):
    cli("train --agent dqn --env Catch --steps 64 --out run")
    cli(f"evaluate --attack none --out out {QUICK} --model", tmp_path / "run")
    assert json.loads(Path("out/run.json").read_text())["about"]["run on Catch"]["flags"] == {"model": "run"}
    assert str(tmp_path) not in Path("out/index.html").read_text()
