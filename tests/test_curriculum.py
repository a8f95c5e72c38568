"""The curriculum command, on real but very short phases."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from support import start, wait_until

import robustbench_rl as rb
from robustbench_rl.curriculum.request import make_plan
from robustbench_rl.errors import DivergedError
from robustbench_rl.evaluation.under_attack import under_attack
from robustbench_rl.specs.curriculum import Recipe, bundled_recipes, recipe_values
from robustbench_rl.training.algorithms.dqn import DQN
from robustbench_rl.training.estimate import attacked_seconds

QUICK = """
from = "catch-dqn"
variant = "bcl-c"
k = 2
grid = [1, 2]
phase_steps = 400
[thresholds]
clean = 0.5
attacked = 0.5
[at]
anchor = 0
pace = false
guard = false
guard_episodes = 8
[radial]
anchor = 0
[score]
attacks = ["fgsm"]
episodes = 10
"""


@pytest.fixture(autouse=True)
def _recipe(_isolated):
    Path("quick.toml").write_text(QUICK)


def test_killed_it_repeats_no_finished_run_and_ends_as_if_it_had_not_been(cli):
    process = start("curriculum quick.toml --workers 2 --out killed/run")
    wait_until(Path("killed/run/phase-02").exists, process)
    process.kill()
    process.communicate()
    finished = {path: path.stat().st_mtime_ns for path in Path("killed/run/phase-01").glob("run-*/*")}
    cli("curriculum quick.toml --workers 1 --out killed/run")
    assert finished
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert "2 phases trained, 0 failed" in cli("curriculum quick.toml --workers 1 --out run").out
    for name in ("runs.csv", "model.toml"):
        assert Path("run", name).read_text() == Path("killed/run", name).read_text()

    runs = pd.read_csv("run/runs.csv")
    kept = runs[runs["decision"] == "kept"]
    assert (len(runs), kept["eps"].tolist()) == (4, [1, 2])
    for phase, folder in zip(("phase-01", "phase-02"), kept["folder"], strict=True):
        assert rb.load_model(f"run/{phase}").sha256 == rb.load_model(f"run/{folder}").sha256
    final = rb.load_model("run")
    assert final.sha256 == rb.load_model("run/phase-02").sha256
    assert [step.settings["eps"] for step in final.history] == [0, 1, 2]
    assert Path("run/curriculum.png").read_bytes().startswith(b"\x89PNG")
    assert "phase_steps was 400, now 500" in cli("curriculum quick.toml --phase-steps 500 --out run", code=2).err


def test_a_diverged_run_fails_alone(cli, monkeypatch):
    advance, first = DQN.advance, []

    def diverge_once(self):
        first.append(self)
        if self is first[0]:
            raise DivergedError("NaN")
        advance(self)

    monkeypatch.setattr(DQN, "advance", diverge_once)
    cli("curriculum quick.toml --eps 1 --workers 1 --out run")
    assert pd.read_csv("run/runs.csv")["decision"].tolist() == ["diverged", "kept"]


def test_a_failed_curriculum_says_so_and_leaves_the_parent(cli):
    Path("quick.toml").write_text(QUICK + "[train]\nlr = 1e30\n")
    result = cli("curriculum quick.toml --workers 1 --out run")
    assert "FAILED" in result.out
    assert set(pd.read_csv("run/runs.csv")["phase_result"]) == {"failed"}
    assert rb.load_model("run").sha256 == rb.load_model("catch-dqn").sha256


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("phase_steps", "phase_step", "Did you mean 'phase_steps'"),
        ("episodes = 10", "episode = 10", "Did you mean 'score.episodes'"),
        ("[1, 2]", "[2, 1]", "grid must rise, but 1 follows 2"),
        ("[1, 2]", "[1, 300]", "from 0 to 255"),
        ("k = 2", "k = 2\nk_min = 3", "k_min"),
        ("[radial]", "[radial]\nkapa = 1", "Did you mean 'kappa'"),
        ("[score]", "[train]\neps = 1\n[score]", "train.eps"),
        ("fgsm", "fgms", "Did you mean 'fgsm'"),
        ("k = 2", "k = ", "not valid TOML"),
        ("k = 2", "format = 3", "Upgrade"),
        ("[score]", "[when.bcl]\nk = 1\n[score]", "a table for each of"),
    ],
)
def test_a_faulty_recipe_is_refused_by_name(cli, old, new, cause):
    Path("quick.toml").write_text(QUICK.replace(old, new))
    assert cause in cli("curriculum quick.toml --out run", code=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        ("", "1,600"),
        ("--variant at --k 1", "400"),
        ("--variant bcl-radial-at", "3,200"),
        ("--variant bcl-radial-distill", "2,400"),
    ],
)
def test_a_dry_run_prints_the_most_steps_and_writes_nothing(cli, flags, most):
    assert f"At most {most} training steps" in cli(f"curriculum quick.toml --dry-run --out run {flags}").out
    assert not Path("run").exists()


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_bundled_recipe_makes_a_plan(name, published):
    import torch
    from support import dueling_state

    recipe, parent = Recipe.with_flags(recipe_values(name), {}, name), {}
    if recipe.parent is None:  # the paper's Atari parents are not in the zoo
        torch.save(dueling_state({"pong": 4, "freeway": 3}.get(name.split("-")[1], 6))[0], "parent.pt")
        parent = {"from": "parent.pt"}
    assert "At most" in make_plan({"recipe": name, "checkpoints": published} | parent).describe()


def test_a_curriculum_from_an_untrained_network_is_warned_of_and_fails(cli):
    Path("mine.py").write_text("from torch.nn import *\ndef net(): return Sequential(Flatten(), Linear(576, 3))")
    result = cli("curriculum --from mine.py:net --env Catch --agent dqn --eps 1 --phase-steps 64 --k 1 --out run")
    assert result.err.index("does not beat blind play") < result.err.index("Phase 1")
    assert "FAILED to meet" in result.out
    assert "evaluate --model run/model.toml --attack standard --eps 1" in result.out


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ("--from catch-dqn --start 3", True),
        ("quick.toml --variant bcl-radial", True),
        ("--from catch-dqn --variant bcl-radial", False),
        ("--from catch-dqn-bcl --start 3", False),
    ],
)
def test_a_recipe_that_presumes_a_radial_parent_says_so(cli, flags, warned):
    result = cli(f"curriculum {flags} --dry-run")
    assert ("presumes a RADIAL parent" in result.err) == warned
    assert "Here it may take" in result.out


@pytest.mark.parametrize(
    ("flags", "stage"),
    [({"variant": "bcl-radial", "eps": 10}, ("radial", (5, 10))), ({}, ("distill", (10, 15, 20, 25)))],
)
def test_the_distillation_recipe_serves_only_if_nothing_else_is_asked(flags, stage):
    (found,) = make_plan({"from": "pong-dqn"} | flags).stages
    assert (found.loss, found.grid) == stage


def test_a_dry_run_lets_a_learning_attack_learn_once_and_from_whole_episodes():
    lengths = []

    class Learning(rb.EpisodeAttack):
        def train(self, simulator):
            lengths.append(simulator.play(simulator.start([0]), "random", 1000)[0].length)
            yield {"nothing": torch.zeros(1)}

        def advance(self, trajectories, simulator):
            return simulator.play(trajectories, "random", 1000)

    model = rb.load_model("hopper-ppo-bcl")
    assert attacked_seconds(model, under_attack("learning", Learning()), 1e-3, 30, torch.device("cpu")) > 0
    assert lengths == [1000]
