"""Tables and verdicts claim no more than was played: of groups, of `worst`, of phases and of curricula."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import ROOT, episodes
from torch import nn

import robustbench_rl as rb
from robustbench_rl.results.csv_files import write_table
from robustbench_rl.specs.cards import read_card
from robustbench_rl.specs.presets import PRESETS
from robustbench_rl.training.checkpoint import Checkpoint

TABLES = ("leaderboard.md", "leaderboard.tex", "index.html")
BRIEF = {"steps": 96, "learning_starts": 32, "guard_episodes": 4, "threads": 1}


def test_a_group_has_no_row_that_one_of_its_runs_lacks(cli):
    cells = [
        (f"a-very-long-name-of-a-method-seed{n}-final-checkpoint", *rest)
        for n in (1, 2)
        for rest in (("none", 0, [1, 1]), ("pgd", 5, [1, -1]))
    ]
    write_table(Path("rows.csv"), episodes(*cells, ("a-failed-run", "none", 0, [-1, -1]), ("模型", "pgd", 5, [1, 1])))
    result = cli("leaderboard rows.csv --group mine=a-* --out merged")
    assert pd.read_csv("merged/groups.csv")["attack"].tolist() == ["none"]
    for text in (result.out, Path("merged/leaderboard.md").read_text()):
        assert "no row for pgd and worst at 5 on Catch, since it was not run on a-failed-run" in text
    legend = "".join(re.findall(r">([^<>]*)</text>", Path("merged/plot-catch.svg").read_text()))
    assert all(name in legend for name, *_ in cells)


def test_a_group_of_perfect_runs_still_has_an_interval():
    write_table(Path("rows.csv"), episodes(*((f"run{n}", "none", 0, [1] * 20) for n in range(3))))
    (group,) = rb.merge_results("rows.csv", group={"mine": "run*"}).attrs["groups"]
    assert 0.6 < group["ci_low"] < 0.9
    assert group["ci_high"] == 1


def test_copies_of_one_checkpoint_are_not_several_runs(cli):
    cli("evaluate --model seed1=catch-dqn seed2=catch-dqn --attack none --episodes 2 --workers 1 --out copies")
    for command in ("leaderboard copies --out merged", "compare copies copies"):
        assert "seed1 and seed2 are the same network" in cli(f"{command} --group mine=seed*", code=2).err


def test_worst_names_its_attacks_unless_one_goes_after_the_return(cli):
    cells = [(model, "none", 0, [1, 1]) for model in "ab"]
    cells += [(model, attack, eps, [1, -eps]) for model in "ab" for attack, eps in (("fgsm", 1), ("pgd", 2))]
    write_table(Path("steps.csv"), episodes(*cells))
    printed = cli("leaderboard steps.csv --group mine=? --out steps").out + cli("compare steps steps").out
    for text in (printed, *(Path("steps", name).read_text() for name in (*TABLES, "plot-catch.svg"))):
        assert "worst of fgsm, pgd" in text
    assert not re.search(r"\sworst(?! of|:)\s", Path("steps/leaderboard.md").read_text() + printed)
    write_table(Path("all.csv"), episodes(*cells, *((model, "lookahead", 1, [1, 0]) for model in "ab")))
    assert "worst of" not in cli("leaderboard all.csv --out all").out


@pytest.mark.parametrize(
    "command",
    ["evaluate --model", "certify --model", "train --robust at --out run --from", "curriculum --out run --from"],
)
def test_an_eps_on_the_unit_scale_is_refused(cli, command):
    error = cli(f"{command} catch-dqn --eps 0.031", code=2).err
    assert "write 8." in error
    assert "write 0.031/255." in error


def test_a_small_eps_that_is_meant_is_taken_and_repeated_as_such(cli):
    cli("evaluate --model catch-dqn --attack fgsm --eps 0.5/255 --episodes 1 --workers 1 --out small")
    assert "--eps 0.5/255" in Path("small/index.html").read_text()
    cli("evaluate --model catch-dqn --attack fgsm --eps 0.5 2 --episodes 1 --workers 1 --out small")
    assert set(pd.read_csv("small/episodes.csv")["eps"]) == {0, 0.5, 2}


def test_a_phase_is_judged_under_standard_and_every_table_says_how_far_it_got(cli, monkeypatch):
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in BRIEF.items())
    line = f"train --from catch-dqn --robust radial --eps 40 --max-regret 0.01 {flags} --out run"
    printed, verdict = cli(line).out, json.loads(Path("run/verdict.json").read_text())
    assert "does not withstand standard" in printed
    assert verdict["attacked"] == -1
    assert verdict["eps_reached"] < 40
    with monkeypatch.context() as patch:
        patch.setattr("robustbench_rl.training.run.standard_score", None)  # a finished run plays it only once
        assert cli(line).out == printed

    evaluated = cli("evaluate --model run catch-dqn --attack fgsm --eps 40 --episodes 2 --workers 1 --out rows").out
    cli("leaderboard rows --group mine=run --out merged")
    for text in (evaluated, *(Path(folder, name).read_text() for folder in ("rows", "merged") for name in TABLES)):
        assert "eps reached" in text
    reached = pd.read_csv("merged/leaderboard.csv").groupby("model")["eps_reached"].first()
    assert reached["run"] == pd.read_csv("merged/groups.csv")["eps_reached"][0] == verdict["eps_reached"]
    assert pd.isna(reached["catch-dqn"])


def test_an_older_card_tells_by_its_note_how_far_it_got():
    shutil.copy(ROOT / "models/catch-dqn.toml", "card.toml")
    with Path("card.toml").open("a") as card:
        card.write(
            '[[history]]\ncommand = ""\nsteps = 1\nseed = 0\nnote = "The phase FELL SHORT: it reached eps 2.5 of 10."\n'
            'settings = { robust = "radial", eps = 10 }\n'
        )
    assert read_card(Path("card.toml")).about["eps_reached"] == 2.5


def test_a_curriculum_that_only_withstands_its_own_scoring_has_failed(cli):
    Path("lax.toml").write_text(
        'from = "catch-dqn"\nvariant = "bcl-mos"\neps = 10\n[score]\nattacks = ["random"]\nepisodes = 12\n'
    )
    printed = cli("curriculum lax.toml --workers 1 --out run").out
    assert "FAILED to meet the thresholds at eps 10. Under standard at eps 10 it scores -" in printed
    unchecked = cli("curriculum lax.toml --workers 1 --no-final-attack --out other").out
    assert "meets the thresholds" not in unchecked
    assert "passed under random up to eps 10. It was not played under standard." in unchecked


@pytest.mark.parametrize("header", ["", "format = 1\n", "format = 2\n"])
def test_a_recipe_gives_the_same_run_as_its_flags(cli, header):
    Path("phase.toml").write_text(f'{header}from = "catch-dqn"\nrobust = "radial"\neps = 5\n')
    by_recipe = rb.train(recipe="phase.toml", out="recipe", final_attack=False, **BRIEF)
    assert (
        by_recipe.sha256
        == rb.train("catch-dqn", robust="radial", eps=5, out="flags", final_attack=False, **BRIEF).sha256
    )
    Path("all.toml").write_text(f'{header}from = "catch-iqn"\nvariant = "bcl-radial"\neps = 10\n')
    plans = (
        cli(f"curriculum {how} --dry-run").out for how in ("all.toml", "--from catch-iqn --variant bcl-radial --eps 10")
    )
    assert len({plan.partition("training steps.")[0] for plan in plans}) == 1


def test_a_run_resumes_with_the_defaults_that_it_stored(monkeypatch):
    def train(steps, **settings):
        rb.train(agent="dqn", env="Catch", steps=steps, threads=1, out="run", **settings)
        return json.loads(Path("run/train.json").read_text())["settings"]

    first = train(64, n_step=2)

    monkeypatch.setitem(PRESETS["new"]["dqn"]["catch"], "lr", 0.5)
    assert train(128, n_step=2) == first | {"steps": 128}
    with pytest.raises(rb.UsageError, match="n_step was 2, now 3"):
        train(128)


class WithCritic(rb.Defence):
    def __init__(self):
        self.parts, self.weight = {"critic": nn.Linear(3, 1)}, nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return (self.parts["critic"](batch.attacked_scores) + self.weight - 1).square().mean()


@pytest.mark.parametrize("parent", ["catch-dqn", "catch-ppo"])
def test_a_defences_networks_learn_and_are_restored(parent):
    def train(defence):
        settings = {"steps": 400, "guard": False, "guard_episodes": 2, "threads": 1, "final_attack": False}
        rb.train(parent, robust=defence, eps=1, out="run", **settings)

    defence = WithCritic()
    before = defence.parts["critic"].weight.detach().clone()
    train(defence)
    assert not torch.equal(defence.parts["critic"].weight, before)
    assert defence.weight != 0
    assert any(
        torch.equal(each, defence.parts["critic"].weight)
        for each in Checkpoint.read(Path("run/checkpoint.safetensors")).modules.values()
    )
    train(fresh := WithCritic())
    assert torch.equal(fresh.parts["critic"].weight, defence.parts["critic"].weight)


def test_a_network_that_a_defence_makes_late_is_refused():
    class Late(rb.Defence):
        def loss(self, batch):
            self.critic = nn.Linear(3, 1)
            return self.critic(batch.scores).mean()

    with pytest.raises(rb.UsageError, match="Make it in __init__"):
        rb.train("catch-dqn", robust=Late(), eps=1, out="run", **BRIEF)
