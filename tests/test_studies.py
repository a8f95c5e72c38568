"""`study`: methods from several seeds, and the table that compares them."""

import random
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import episodes, start, wait_until

import robustbench_rl as rb
from robustbench_rl.results.pairs import PAIR_COLUMNS
from robustbench_rl.specs.catalogue import DEFENCES
from robustbench_rl.specs.study import read_study

HEAD = """
envs = ["Catch"]
agent = "ppo"
seeds = 2
eps = [5, 10]
attacks = ["fgsm"]
episodes = 6
[train]
steps = 700
[methods.plain]
"""
PHASE = "steps = 400\nguard = false\nguard_episodes = 2\n"
RADIAL = f'[methods.radial]\nrobust = "radial"\n{PHASE}'
MINE = f'[methods.mine]\nrobust = "mine.py:Mine:weight=0.5"\n{PHASE}'
FAILS_ONCE = """
import robustbench_rl as rb
from pathlib import Path

class Mine(rb.Defence):
    def __init__(self, weight):
        self.weight = weight

    def loss(self, batch):
        if Path("bad-luck").exists():
            Path("bad-luck").unlink()
            raise ValueError("no luck")
        return self.weight * batch.attacked_scores.square().mean()
"""


def study(text=HEAD + RADIAL):
    Path("study.toml").write_text(text)
    return "study study.toml --workers 1 --out out"


def cells(folder="out"):
    return set(pd.read_csv(f"{folder}/episodes.csv")[["model", "attack", "eps", "episode"]].itertuples(index=False))


def written(pattern):
    return {path: path.stat().st_mtime_ns for path in Path("out/runs").rglob(pattern)}


def test_a_study_writes_the_papers_table_and_later_runs_only_what_is_new(cli):
    shown = cli(study()).out
    assert [line.split()[0] for line in shown.splitlines()[2:4]] == ["plain", "radial"]
    assert {model for model, *_ in cells()} == {f"{name}-seed{seed}" for name in ("plain", "radial") for seed in (0, 1)}
    assert Path("out/methods.pdf").read_bytes().startswith(b"%PDF")
    parents = [rb.load_model(f"out/runs/Catch/parents/seed-{seed}/model") for seed in (0, 1)]
    assert parents[0].sha256 != parents[1].sha256
    hardened = rb.load_model("out/runs/Catch/method-radial/seed-1/model")
    assert hardened.history[0] == parents[1].history[0]
    assert hardened.history[1].settings["eps"] == 10

    board, pairs = pd.read_csv("out/leaderboard.csv"), pd.read_csv("out/pairs.csv")
    means = board.query("attack == 'fgsm' and eps == 10").groupby(board["model"].str[:-6])["mean"].mean()
    pair = pairs.query("attack == 'fgsm' and eps == 10").squeeze()
    assert (pair["a"], pair["b"]) == ("radial", "plain")
    assert pair["difference"] == pytest.approx(means["radial"] - means["plain"], abs=1e-4)

    before = written("*.safetensors") | written("episodes.csv")
    more = study(HEAD.replace("seeds = 2", "seeds = 3") + RADIAL + f'[methods.at]\nrobust = "at"\n{PHASE}')
    assert "6 of its 12 runs are left" in cli(f"{more} --dry-run").out
    table = rb.run_study("study.toml", out="out", workers=1)
    assert before.items() < (written("*.safetensors") | written("episodes.csv")).items()
    assert {(row["group"], row["runs"]) for row in table.attrs["groups"]} == {("plain", 3), ("radial", 3), ("at", 3)}

    assert "trained otherwise" in cli(study(HEAD + RADIAL + "kappa = 0.1"), code=2).err


def test_a_failed_run_costs_only_its_cell_and_is_shown_as_failed(cli):
    Path("mine.py").write_text(FAILS_ONCE)
    Path("bad-luck").touch()
    result = cli(study(HEAD + MINE), code=1)
    assert {model for model, *_ in cells()} == {"plain-seed0", "plain-seed1", "mine-seed1"}
    assert "mine from seed 0 on Catch" in result.out + result.err
    assert "no luck" in result.out + result.err
    groups = pd.read_csv("out/groups.csv").query("group == 'mine'")
    assert set(zip(groups["runs"], groups["failed"], strict=True)) == {(2, 1)}
    assert groups["mean"].isna().all()
    assert pd.read_csv("out/pairs.csv")["difference"].isna().all()
    for name in ("methods.tex", "leaderboard.md", "index.html"):
        assert "failed" in Path("out", name).read_text("utf-8").lower()

    cli(study(HEAD + MINE))
    assert pd.read_csv("out/groups.csv")["mean"].notna().all()
    assert rb.load_model("out/runs/Catch/method-mine/seed-1/model").history[1].settings["robust"] == "Mine(weight=0.5)"


def test_a_study_that_is_killed_at_random_moments_ends_with_the_same_cells(cli):
    line, moments = study(), random.Random(0)
    for reached in ("parents/seed-0", "method-plain/seed-0", "method-radial/seed-0/model"):
        process = start(line.replace("--workers 1", "--workers 2"))
        wait_until(Path("out/runs/Catch", reached).exists, process)
        time.sleep(moments.uniform(0, 0.3))
        process.kill()
        process.communicate()
    cli(line)
    models = [f"{name}-seed{seed}" for name in ("plain", "radial") for seed in (0, 1)]
    rows = ("none", 0), ("fgsm", 5), ("fgsm", 10)
    assert cells() == {(model, *row, episode) for model in models for row in rows for episode in range(6)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD.replace("episodes", "episods"), "episods"),
        (HEAD.replace('"Catch"', '"Catch", "Ctach"'), "Ctach"),
        (HEAD.replace('"Catch"', '"Catch", "catch"'), "listed twice"),
        (HEAD.replace('"fgsm"', '"fgms"'), "fgms"),
        (HEAD.replace("[5, 10]", "[0.03]"), "ambiguous"),
        (HEAD.replace("steps = 700", "stesp = 700"), "[train]"),
        (HEAD + RADIAL.replace('"radial"', '"radail"'), "[methods.radial]"),
        (HEAD + RADIAL + "kapa = 0.5", "kapa"),
        (HEAD + RADIAL + "seed = 4", "set by the study"),
        (HEAD + MINE, "mine.py"),
        (HEAD + '[methods.bcl]\nvariant = "bcl-moss"', "bcl-moss"),
        (HEAD + '[methods."a/b"]', "A method's name"),
        ('threat = "shift"\n' + HEAD.replace("fgsm", "greedy") + RADIAL, "linf and l2"),
        ("format = 99\n" + HEAD, "reads up to 1"),
    ],
    ids=lambda value: value[:20] if "\n" not in value else "",
)
def test_a_mistake_is_named_before_any_training(cli, text, message):
    assert message in cli(study(text), code=2).err
    assert not Path("out").exists()


def test_the_bundled_study_compares_every_defence_with_none():
    bundled = read_study("defences")
    assert {table.get("robust") for table in bundled.methods.values()} == {None, *DEFENCES} - {"distill"}


def test_pairs_give_the_difference_and_the_chance_that_a_run_is_the_better(cli):
    spread, means = np.linspace(-0.01, 0.01, 20), {"a0": 0.1, "a1": 0.2, "a2": 0.6, "b0": 0.2, "b1": 0.7, "b2": 0.9}
    rows = [(name, *row, mean + spread) for name, mean in means.items() for row in (("none", 0), ("pgd", 5))]
    episodes(*rows).to_csv("runs.csv", index=False)
    cli("leaderboard runs.csv --group old=a* new=b* --out out")
    pairs = pd.read_csv("out/pairs.csv")
    pair = pairs.query("attack == 'pgd'").squeeze()
    assert tuple(pairs.columns) == PAIR_COLUMNS
    assert (pair["a"], pair["b"], pair["difference"]) == ("new", "old", pytest.approx(0.3))
    assert pair["p_better"] == pytest.approx(7.5 / 9, abs=1e-4)  # seven wins and a tie
    assert pair["ci_low"] < 0 < 0.6 < pair["ci_high"]
    bold = [line.split()[0] for line in Path("out/methods.tex").read_text().splitlines() if "\\textbf" in line]
    assert bold == ["new"]
