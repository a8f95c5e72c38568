"""What must hold for every kind of agent."""

from pathlib import Path

import pandas as pd
import pytest

import robustbench_rl as rb
from robustbench_rl.specs.learners import AGENTS

NEW_KINDS = ["catch-iqn", "catch-rnd-ppo", "catch-muzero", "catch-world-model"]


@pytest.mark.parametrize("agent", AGENTS)
def test_each_catch_agent_wins_clean_and_hides_no_gradients(agent):
    """A large eps alone would fell it, so at a small one PGD must also flip far more actions than noise does."""
    table = rb.evaluate(f"catch-{agent}", attack=["pgd:steps=10", "random"], eps=[12, 128], episodes=40, workers=1)
    table = table.set_index(["attack", "eps"])
    assert table["mean"]["none", 0] >= 0.9
    assert table["mean"]["pgd:steps=10", 128] <= 0
    assert table["flip_rate"]["pgd:steps=10", 12] > 2 * table["flip_rate"]["random", 12] > 0


@pytest.mark.parametrize(
    ("name", "options"), [("catch-muzero", {}), ("catch-world-model", {}), ("catch-iqn", {"quantiles": "sampled"})]
)
def test_rows_depend_on_neither_the_batch_nor_the_cache(name, options):
    settings = {"attack": ["pgd:steps=5", "ri-fgsm"], "eps": 4, "workers": 1, "per_episode": True, **options}
    together = rb.evaluate(name, episodes=12, **settings)
    for episodes in (1, 12):
        apart = rb.evaluate(name, episodes=episodes, cache=False, out="folder", **settings)
    pd.testing.assert_frame_equal(together, apart)
    assert together["flips"].sum() > 0


def test_bounds_that_do_not_apply_are_marked_and_the_rest_goes_on(cli):
    line = "certify --figure certification-rate --eps 1 --episodes 2 --workers 1 --model"
    assert "tree search" in cli(line, "catch-muzero", code=2).err
    cli(line, *NEW_KINDS)
    cli("evaluate --model catch-dqn --attack none --episodes 2")  # the marks outlive their command
    rows = {
        row.split()[1]: row for row in Path("results/latest/leaderboard.md").read_text().splitlines() if "| c" in row
    }
    assert ["n/a" in rows[name] for name in NEW_KINDS] == [False, False, True, True]
    assert all("%" in rows[name] for name in NEW_KINDS[:2])


@pytest.mark.parametrize(
    "line", ["train --from catch-muzero --robust at --eps 1", "curriculum --from catch-world-model --eps 1"]
)
def test_robust_training_is_refused_where_there_is_none(cli, line):
    assert "no robust training" in cli(f"{line} --out run", code=2).err


@pytest.mark.parametrize(
    "flags", ["catch-iqn --robust radial", "catch-iqn --robust distill", "catch-rnd-ppo --robust at"]
)
def test_iqn_and_rnd_ppo_take_the_robust_losses(cli, flags):
    """Any training changes the weights, so what must show is eps."""
    for eps in (1, 9):
        cli(f"train --from {flags} --eps-start {eps} --eps {eps} --steps 64 --no-guard --no-final-attack --out {eps}")
    assert rb.load_model("1").sha256 != rb.load_model("9").sha256


SHRUNK = {
    "muzero": "--envs 2 --simulations 2 --buffer-size 100 --batch-size 2 --train-every 4",
    "world-model": "--envs 2 --rollout-frames 6 --vae-updates 1 --memory-updates 1 --batch-size 2 "
    "--population 4 --trials 1",
    "iqn": "--envs 2 --buffer-size 100 --batch-size 2 --train-quantiles 2",
}


@pytest.mark.parametrize(
    "recipe", ["muzero-atari", "muzero-procgen", "world-model-atari", "world-model-procgen", "iqn-atari"]
)
def test_a_full_size_recipe_starts_checkpoints_and_resumes(cli, recipe):
    line = f"train {recipe} {SHRUNK[recipe.rpartition('-')[0]]} --max-steps 3 --eval-every 0 --threads 1 --out run"
    cli(f"{line} --steps 8")
    first, curve = rb.load_model("run"), Path("run/curve.csv").read_text()
    cli(f"{line} --steps 20")
    assert Path("run/curve.csv").read_text().startswith(curve)
    assert rb.load_model("run").sha256 != first.sha256
    assert rb.load_model("run").history[-1].steps >= 20


@pytest.mark.cuda
@pytest.mark.parametrize("name", NEW_KINDS)
def test_each_kind_plays_and_trains_on_the_gpu(cli, name):
    assert rb.evaluate(name, attack="fgsm", eps="0.01/255", device="cuda")["mean"].min() > 0.7
    short = "--rollout-frames 640 --vae-updates 2 --memory-updates 2" if "world" in name else ""
    cli(f"train --from {name} --steps 2100 {short} --device cuda --out run")
    assert rb.load_model("run").sha256 != rb.load_model(name).sha256
