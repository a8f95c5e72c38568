"""The examples in the docs, run as they stand."""

import importlib
import json
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import ROOT

import robustbench_rl as rb
from robustbench_rl.specs.cards import read_card, zoo_cards
from robustbench_rl.training.checkpoint import Checkpoint

PAGES = [ROOT / "README.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("source", [block for block in blocks("api.md", "python") if "print(" in block])
def test_an_api_example_prints_a_table(source, capsys, monkeypatch):
    monkeypatch.setattr("robustbench_rl.workers.local.count_cores", lambda: 1)
    Path("example.py").write_text(source)
    runpy.run_path("example.py")
    assert "worst" in capsys.readouterr().out


def test_the_intrinsic_reward_example_counts_every_step_and_changes_the_agent(cli):
    Path("counts.py").write_text(blocks("api.md", "python")[-1])
    line = blocks("api.md", "sh")[-1].removeprefix("robustbench-rl")
    cli(line)
    saved = Checkpoint.read(Path("runs/counts/checkpoint.safetensors"))
    assert saved.modules["curiosity.source.visits"].sum() == torch.tensor(saved.progress.steps)
    cli(line.replace("--intrinsic counts.py:Counts", "").replace("runs/counts", "plain"))
    assert rb.load_model("plain").sha256 != rb.load_model("runs/counts").sha256


def test_the_example_defence_hardens_an_agent_in_a_curriculum(cli):
    Path("steady.py").write_text(next(block for block in blocks("api.md", "python") if "rb.Defence" in block))
    line = next(block for block in blocks("api.md", "sh") if "steady.py" in block).removeprefix("robustbench-rl")
    assert "It meets the thresholds at eps 10" in cli(f"{line} --increment 10 --phase-steps 5000 --workers 1").out
    assert "--loss steady.py:Steady" in rb.load_model("runs/steady").history[-1].command


def test_the_example_files_are_accepted(cli):
    for name in ("curriculum", "training", "attacks", "studies"):
        Path(f"{name}.toml").write_text(blocks(f"{name}.md", "toml")[0])
    assert "eps 2, 5, 10" in cli("curriculum curriculum.toml --dry-run").out
    assert "12 of its 12 runs are left" in cli("study studies.toml --dry-run").out
    cli("train training.toml --steps 64 --no-final-attack --out run")
    assert rb.load_model("run").agent == "muzero"
    assert (
        "restarts=50"
        in cli("evaluate --model run --attack attacks.toml --eps 1 --episodes 1 --max-steps 1 --workers 1").out
    )


def test_the_tutorial_runs_from_top_to_bottom(cli):
    """With less training and fewer episodes."""
    shorter = {"train": "--steps 3000", "curriculum": "--phase-steps 400 --k 1 --workers 1", "watch": ""}
    for line in "".join(blocks("tutorial.md", "sh")).splitlines():
        line = line.removeprefix("robustbench-rl ")
        cli(f"{line} {shorter.get(line.split()[0], '--episodes 2 --workers 1')}")
    table = rb.merge_results(["results/tutorial"])
    assert {"standard", "absolute-worst-case"} <= set(table.query("model == 'hardened'")["attack"])


def test_the_second_tutorial_runs_from_top_to_bottom(cli):
    """With less training, fewer seeds and a quicker attack."""
    (source,), (study,), (lines,) = (blocks("tutorial-defence.md", kind) for kind in ("python", "toml", "sh"))
    Path("smooth.py").write_text(source)
    study = study.replace("seeds = 3", "seeds = 1").replace("episodes = 30", 'attacks = "fgsm"\n[train]\nsteps = 700')
    Path("study.toml").write_text(study.replace("robust =", "steps = 400\nrobust ="))
    for line in lines.splitlines():
        cli(line.removeprefix("robustbench-rl "), "--workers", 1)
    assert set(pd.read_csv("results/study/pairs.csv").query("a == 'mine'")["b"]) == {"plain", "sa", "radial"}


def test_each_method_leads_to_its_code():
    links = re.findall(r"\[`(\w+)`\]\(\.\./(\S+?)\.py\)", (ROOT / "docs/methods.md").read_text(encoding="utf-8"))
    assert len(links) > 30
    for name, path in links:
        assert hasattr(importlib.import_module(path.replace("/", ".")), name), (path, name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub("[,']", "", heading).lower().replace(" ", "-") for heading in headings]


def test_quoted_tables_are_those_of_the_published_leaderboard():
    for path, text in runpy.run_path(str(ROOT / "results/quote.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run python results/quote.py"


def test_the_published_leaderboard_is_that_of_its_episodes():
    table = rb.merge_results(sorted(ROOT.glob("results/runs/*")))
    stored, columns = (
        pd.read_csv(ROOT / "results/leaderboard.csv"),
        ["model", "attack", "eps", "episodes", "mean", "rank"],
    )
    pd.testing.assert_frame_equal(pd.DataFrame(table)[columns], stored[columns], check_dtype=False)


def test_every_agent_of_the_zoo_has_met_standard_for_20_episodes():
    board = pd.read_csv(ROOT / "results/leaderboard.csv").query("attack == 'standard' and episodes >= 20")
    wanted = {(name, (read_card(path).eps or [10])[0]) for name, path in zoo_cards().items()}
    assert wanted - set(zip(board["model"], board["eps"], strict=True)) == set()


def test_the_notebook_runs_from_top_to_bottom(monkeypatch):
    """But for its installation, and with less training and fewer episodes."""
    monkeypatch.setattr("robustbench_rl.workers.local.count_cores", lambda: 1)
    cells, names = json.loads((ROOT / "docs/colab.ipynb").read_text())["cells"], {}
    install, *sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert install.startswith("%pip install")
    for source in sources:
        exec(re.sub(r"STEPS = \d+", "STEPS = 64", re.sub(r"EPISODES = \d+", "EPISODES = 1", source)), names)
    assert set(names["table"].query("attack == 'standard'")["model"]) == {"catch-dqn", "catch-dqn-bcl", "hardened"}
