import shlex
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import CPU, frames_of, settings_for

import robustbench_rl as rb
from robustbench_rl.envs.registry import make_env
from robustbench_rl.training import loop
from robustbench_rl.training.checkpoint import Checkpoint
from robustbench_rl.training.learner import Setup
from robustbench_rl.training.parents import with_older_frames
from robustbench_rl.training.run import LEARNERS, TrainingRun


def mean_return(model, **settings):
    return rb.evaluate(model, **{"attack": "none", "episodes": 100, "workers": 1} | settings)["mean"].iloc[-1]


@pytest.mark.parametrize(("agent", "steps"), [("dqn", "10000 --explore-steps 4000"), ("ppo", "40000")])
def test_a_learner_learns_catch(cli, agent, steps):
    cli(f"train --agent {agent} --env Catch --steps {steps} --eval-every 4000 --out run")
    assert mean_return("run") >= 0.7  # random play scores about -0.5
    curve = pd.read_csv("run/curve.csv")
    assert curve["step"].is_monotonic_increasing
    best = rb.load_model("run/best.toml")
    assert best.history[-1].steps in curve.loc[curve["eval_return"] == curve["eval_return"].max(), "step"].tolist()


@pytest.mark.parametrize(
    ("agent", "flags"),
    [
        ("iqn", "--steps 6000 --explore-steps 3000 --batch-size 32 --train-quantiles 8"),
        ("rnd-ppo", "--steps 10000"),
        ("muzero", "--steps 8000 --simulations 8"),
        (
            "world-model",
            "--steps 20000 --rollout-frames 1000 --vae-updates 200 --memory-updates 20 "
            "--trials 2 --latents 4 --memory-size 4",
        ),
    ],
)
def test_a_learner_learns_to_balance(cli, agent, flags):
    cli(f"train --agent {agent} --env CartPole-v0 {flags} --out run")
    assert mean_return("run", episodes=20) >= 60  # random play scores about 22


@pytest.mark.parametrize("agent", ["dqn", "ppo", "iqn", "rnd-ppo", "muzero"])
def test_the_command_on_a_card_makes_the_same_weights(cli, agent):
    cli(f"train --agent {agent} --env CartPole-v1 --steps 400 --seed 3 --out first/run")
    first = rb.load_model("first/run")
    cli("", *shlex.split(first.history[-1].command)[1:])
    cli(f"train --agent {agent} --env CartPole-v1 --steps 400 --seed 4 --out other")
    assert rb.load_model("run").sha256 == first.sha256 != rb.load_model("other").sha256


@pytest.mark.parametrize(
    ("parent", "robust"),
    [*((f"catch-{agent}", "none") for agent in ("dqn", "ppo", "rnd-ppo", "muzero")), ("catch-dqn", "distill")],
)
def test_a_checkpoint_restores_all_that_it_saved(monkeypatch, parent, robust):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    parent = rb.load_model(parent)
    settings = settings_for(
        parent.agent, parent.env, parent, {"steps": 1500, "robust": robust, "eps": int(robust != "none")}
    )
    job = TrainingRun(parent.agent, parent.env, settings, parent, Path("run"), "", CPU)
    stopped = job()
    reached = next(row["step"] for row in stopped if row["loss"] is not None)
    stopped.close()
    saved = Checkpoint.read(Path("run/checkpoint.safetensors"))
    learner = LEARNERS["distill" if robust == "distill" else parent.agent](
        parent.policy.module, settings, Setup(parent.env, CPU, reached)
    )
    saved.restore(learner)
    saved.write(Path("again.safetensors"), learner)
    again = Checkpoint.read(Path("again.safetensors"))
    assert saved.optimiser
    torch.testing.assert_close((again.modules, again.optimiser), (saved.modules, saved.optimiser), rtol=0, atol=0)
    assert next(row["step"] for row in list(job())) > reached
    assert pd.read_csv("run/curve.csv")["step"].is_unique


def test_a_folder_takes_more_steps_and_no_other_change(cli):
    line = "train --agent dqn --env Catch --out run"
    cli(f"{line} --steps 80")
    weights = rb.load_model("run").sha256
    cli(f"{line} --steps 80")
    assert rb.load_model("run").sha256 == weights
    assert "lr was 0.001, now 0.5" in cli(f"{line} --steps 80 --lr 0.5", code=2).err
    cli(f"{line} --steps 160")
    assert rb.load_model("run").history[-1].steps == 160
    assert "steps was 160, now 80" in cli(f"{line} --steps 80", code=2).err


@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_divergence_is_reported_and_leaves_no_model(cli, agent):
    assert "diverged" in cli(f"train --agent {agent} --env Catch --steps 2000 --lr 1e30 --out run", code=1).err
    assert not Path("run/model.toml").exists()


def test_ppo_trains_on_atari_from_scratch(cli):
    cli("train --agent ppo --env ALE/Pong-v5 --preprocessing standard --steps 16 --envs 2 --out run")
    assert rb.load_model("run").policy.module.architecture.obs_shape == (4, 84, 84)


def test_a_long_run_reports_before_its_curve_has_a_row(monkeypatch):
    monkeypatch.setattr(loop, "REPORT_SECONDS", 0)
    parent = rb.load_model("catch-dqn")
    settings = settings_for("dqn", parent.env, parent, {"steps": 10**9})
    with closing(TrainingRun("dqn", parent.env, settings, parent, Path("run"), "", CPU)()) as rows:
        assert [next(rows)["step"] for _ in range(2)] == [8, 16]


@pytest.mark.cuda
@pytest.mark.parametrize("flags", ["catch-dqn --robust at", "catch-ppo --robust radial", "catch-dqn --robust distill"])
def test_training_on_the_gpu(cli, flags):
    cli(f"train --from {flags} --eps 0.1/255 --steps 1500 --device cuda --out run")
    assert mean_return("run", device="cpu") > 0.5


@pytest.mark.parametrize("name", ["pong-dqn", "pong-ppo"])
def test_older_frames_leave_a_parents_scores_as_they_were(name):
    parent = rb.load_model(name)
    wider = with_older_frames(parent, 2)
    obs = frames_of(wider, 4, every=20)
    assert obs.shape[1] == parent.policy.module.architecture.obs_shape[0] + 2
    torch.testing.assert_close(wider.policy.scores(obs, None), parent.policy.scores(obs[:, 2:], None))


def test_a_run_with_older_frames_learns_to_use_them_and_its_card_says_so(cli):
    cli("train --from pong-dqn --add-frames 1 --steps 64 --threads 1 --out run")
    model = rb.load_model("run")
    assert model.env.frames == 2
    assert model.policy.module.trunk[1].weight[:, 0].any()
    assert "--from pong-dqn --add-frames 1" in model.history[-1].command


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--from catch-dqn --add-frames 1", "on Atari"),
        ("--agent dqn --env Pong --add-frames 1", "needs --from"),
        ("--from pong-dqn --add-frames 0", "above 0"),
        ("--from pong-dqn --add-frames 1000000", "frames"),
    ],
)
def test_older_frames_are_refused_where_they_mean_nothing(cli, flags, message):
    assert message in cli(f"train {flags} --out run", code=2).err


@pytest.mark.parametrize("agent", ["dqn", "ppo"])
def test_a_new_network_sees_breakouts_paddle_and_an_older_folder_keeps_its_crop(cli, agent):
    def sees_the_paddle(folder):
        with closing(make_env(rb.load_model(folder).env)) as env:
            after = [[env.reset(0), *(env.step(action).obs for _ in range(3))][-1] for action in (2, 3)]
        return bool((after[0] != after[1]).any())

    brief = "--steps 32 --envs 2 --threads 1" + " --rollout-steps 8" * (agent == "ppo")
    line = f"train --agent {agent} --env Breakout {brief}"
    cli(f"{line} --out new")
    cli(f"{line} --preprocessing bcl --out old")
    cli(f"{line} --steps 48 --out old")
    assert (sees_the_paddle("new"), sees_the_paddle("old")) == (True, False)


def test_a_new_atari_dqn_sees_two_frames_and_its_children_keep_its_kind_of_value(cli):
    line = "train --agent dqn --env Breakout --steps 32 --envs 2 --threads 1"
    cli(f"{line} --out new")
    cli(f"{line} --frames 1 --out single")
    assert [rb.load_model(name).env.frames for name in ("new", "single")] == [2, 1]
    for parent, expected in (("new", ("sqrt", True)), ("pong-dqn", ("clip", False))):
        model = rb.load_model(parent)
        for chosen in ({}, {"robust": "radial", "eps": 1}):
            found = settings_for("dqn", model.env, model, chosen)
            assert (found.rewards, found.terminal_on_life_loss) == expected


def test_a_default_radial_phase_on_atari_runs_under_l2(cli):
    flags = "--threat l2 --eps 20 --steps 64 --max-steps 20 --no-final-attack --threads 1"
    cli(f"train --from pong-dqn --robust radial {flags} --out run")
    assert rb.load_model("run").history[-1].settings["threat"] == "l2"
