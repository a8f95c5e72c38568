"""Robust phases at their defaults: the anchor, the pacing, the guard and the verdict."""

import signal
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import CPU, catch_mlp, settings_for, start, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import tensor

import robustbench_rl as rb
from robustbench_rl.bounds.backends import TrainingBounds
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.evaluation.blind import blind_returns
from robustbench_rl.evaluation.selection import distinct_starts
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.linf import Linf
from robustbench_rl.training.algorithms.dqn import DQN
from robustbench_rl.training.checkpoint import Checkpoint
from robustbench_rl.training.hardening.pacing import Pacer, regret
from robustbench_rl.training.hardening.verdict import Verdict
from robustbench_rl.training.request import prepare_run
from robustbench_rl.training.run import TrainingRun

SHORT = "train --from catch-dqn --robust radial --eps 1 --steps 1200 --guard-checks 3 --no-final-attack"


def clean_and_attacked(model, eps):
    return rb.evaluate(model, attack="pgd", eps=eps, episodes=100, workers=1)["mean"].iloc[:2].tolist()


@pytest.mark.parametrize("robust", ["at", "radial"])
@pytest.mark.parametrize(("parent", "steps"), [("catch-dqn", 3000), ("catch-ppo", 7000)])
def test_each_loss_hardens_each_learner_and_keeps_its_skill(cli, parent, robust, steps):
    line = f"train --from {parent} --robust {robust} --eps 15 --steps {steps} --guard-checks 3 --no-final-attack"
    out = cli(f"{line} --out run").out
    assert "The phase reached eps 15." in out
    assert "evaluate --model run/model.toml --attack standard --eps 15" in out
    clean, attacked = clean_and_attacked("run", 15)
    assert clean >= 0.9
    assert attacked > clean_and_attacked(parent, 15)[1] + 0.5
    history = rb.load_model("run").history
    assert [step.parent for step in history] == [None, parent]
    assert "an anchor to the parent and a paced eps: ours" in history[-1].note


@pytest.mark.parametrize(
    ("parent", "flags"),
    [
        ("catch-dqn", "radial --steps 1200 --anchor 0 --no-pace --no-guard --lr 1e-3"),
        ("catch-ppo", "radial --steps 4000 --anchor 0 --no-pace --no-guard --lr 1e-3"),
        ("catch-iqn", "radial --steps 1200"),
        ("catch-rnd-ppo", "radial --steps 2000"),
        ("catch-dqn", "distill --steps 1200 --lr 1e-3"),
    ],
)
def test_bound_training_raises_the_certification_rate(cli, parent, flags):
    cli(f"train --from {parent} --eps 1 --robust {flags} --no-final-attack --out run")
    rates = rb.certify([parent, "run"], figure="certification-rate", eps=1, workers=1)["certified_rate"].dropna()
    assert rates.iloc[1] > rates.iloc[0] + 0.1
    assert ("ours" in rb.load_model("run").history[-1].note) == (parent in ("catch-iqn", "catch-rnd-ppo"))


def test_the_papers_adversarial_loss_raises_the_attacked_return(cli):
    cli("train --from catch-ppo --robust at --anchor 0 --no-pace --no-guard --eps 8 --steps 7000 --out run",
        "--no-final-attack")  # fmt: skip
    assert clean_and_attacked("run", 8)[1] > clean_and_attacked("catch-ppo", 8)[1] + 0.3


@pytest.mark.parametrize(("name", "bias", "steps"), [("catch-dqn", 0.4, 3000), ("catch-ppo", 9.0, 12000)])
def test_the_anchor_lets_a_weak_parent_improve(name, bias, steps):
    parent = rb.load_model(name)
    parent.policy.module.head[-1].bias.data[0] += bias  # too fond of going left
    rb.train(parent, robust="radial", eps=2, steps=steps, final_attack=False, out="run")
    verdict = Verdict.read(Path("run"))
    assert "anchor" in rb.load_model("run").history[-1].note
    assert verdict.blind + 0.2 < verdict.parent < 0.7
    assert verdict.clean > verdict.parent + 0.2


def test_a_network_too_deep_for_bounds_keeps_its_skill():
    parent = rb.load_model("catch-ppo")
    head = parent.policy.module.head
    width = head[-1].in_features
    turn = torch.nn.init.orthogonal_(torch.empty(width, width), generator=torch.Generator().manual_seed(0))
    for weight in [turn, turn.T] * 4:  # these change no score, and each widens the bounds several times
        head.insert(-1, layer := torch.nn.Linear(width, width, bias=False))
        layer.weight.data = weight.clone().contiguous()
    chosen = {"robust": "radial", "eps": 5, "steps": 2000, "guard": False, "lr": 5e-4}
    settings = settings_for("ppo", parent.env, parent, chosen)
    list(TrainingRun("ppo", parent.env, settings, parent, Path("run"), "", CPU)())
    verdict = Verdict.read(Path("run"))
    assert verdict.eps_reached < 1
    assert verdict.clean > 0.9


def test_regret_is_the_share_of_the_stakes_that_an_attacker_can_take():
    worth, reachable = tensor([[4.0, 3.0, 0.0], [1.0, 2.0, 0.0]]), tensor([[True, True, False], [True, True, False]])
    # In the second row the network itself differs from the parent, which is not the attacker's doing.
    assert regret(worth, tensor([0, 0]), reachable) == pytest.approx(1 / 6)


def test_eps_rises_waits_and_retreats():
    pacer = Pacer(Settings(robust="at", eps=10, pace=True, pace_share=1, steps=64_000))

    def after(updates, batch_regret, speed=1.0):
        for _ in range(updates):
            pacer.update(batch_regret, speed)
        return pacer.eps

    assert 3 < after(500, 0.1) < 6
    held = after(50, 0.5)
    assert after(100, 0.5) == held
    lowered = after(50, 1.0)
    assert lowered < held / 2
    rising = after(100, 0.0)
    assert after(10, 0.0, speed=0.5) - rising == pytest.approx(5 * 10 / 750)
    assert after(1000, 0.0) == 10


def test_eps_waits_for_the_first_update_and_a_short_phase_says_so(cli):
    out = cli("train --from catch-dqn --robust radial --eps 200 --steps 1200 --max-regret 0.1 --out run").out
    curve, verdict = pd.read_csv("run/curve.csv"), Verdict.read(Path("run"))
    assert curve.loc[curve["step"] < 600, "eps"].nunique() == 1
    assert 0 < verdict.eps_reached < 200
    assert f"FELL SHORT: it reached eps {verdict.eps_reached:.3g} of 200" in out


def wreck_at(monkeypatch, when, value):
    """Sets every weight to `value` after the updates for which `when(learner)` holds. Gives the learner's speeds."""
    update, speeds = DQN.update, []

    def wrecking(self):
        speeds.append(self.speed)
        update(self)
        if when(self):
            for parameter in self.network.parameters():
                parameter.data.fill_(value)

    monkeypatch.setattr(DQN, "update", wrecking)
    return speeds


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_the_guard_undoes_a_collapse_and_slows_down(cli, monkeypatch, value):
    speeds = wreck_at(monkeypatch, lambda learner: learner.steps == 1000 and learner.speed == 1, value)
    assert "Collapses that the guard undid: 1" in cli(f"{SHORT} --out run").out
    assert (speeds[0], speeds[-1]) == (1, 0.5)
    assert clean_and_attacked("run", 1)[0] >= 0.9


@pytest.mark.parametrize(("explored", "collapses"), [(1.0, 0), (-1.0, 1)])
def test_the_guard_gives_up_no_eps_for_a_loss_that_a_few_random_actions_end(monkeypatch, explored, collapses):
    greedy = iter([-1.0, 1.0, 1.0])
    monkeypatch.setattr(
        TrainingRun, "_play", lambda self, network, explore=0: (explored if explore else next(greedy),) * 120
    )
    rb.train("catch-dqn", robust="radial", eps=1, steps=400, guard_checks=3, final_attack=False, out="run")
    assert Verdict.read(Path("run")).collapses == collapses


def test_a_collapse_at_the_end_never_replaces_a_better_model(cli, monkeypatch):
    cli(f"{SHORT} --out run")
    good = rb.load_model("run").sha256
    wreck_at(monkeypatch, lambda learner: True, 0.0)
    cli(f"{SHORT} --steps 1600 --out run")
    model = rb.load_model("run")
    assert (model.sha256, model.history[-1].steps) == (good, 1200)


def test_a_phase_that_keeps_diverging_ends_with_its_parent(cli):
    parent = "catch-dqn"
    line = f"train --from {parent} --robust at --eps 5 --lr 1e30 --guard-episodes 4 --out run"
    assert "FELL SHORT: it reached eps 0 of 5" in cli(line).out == cli(line).out
    assert rb.load_model("run").sha256 == rb.load_model(parent).sha256


def test_without_the_guard_a_collapse_is_reported_with_both_figures(cli, monkeypatch):
    wreck_at(monkeypatch, lambda learner: True, 0.0)
    out = cli(f"{SHORT} --no-guard --no-pace --final-attack --guard-episodes 12 --out run").out
    assert "it scores below its parent, and it does not withstand standard, and it does not beat blind play" in out
    assert f"Its clean return is {Verdict.read(Path('run')).clean:.2f}, its parent's 1.00" in out


def test_a_blind_parent_is_warned_of_before_any_training(caplog):
    prepare_run({"from": catch_mlp(), "env": "Catch", "agent": "dqn", "robust": "at", "eps": 1, "out": "run"})
    assert "does not beat blind play" in caplog.text
    assert not Path("run").exists()


def test_the_blind_baseline_is_the_best_constant_action_on_catch():
    """Wherever it ends, the paddle covers 3 of 12 columns."""
    catch = EnvSpec(id="Catch")
    seeds = distinct_starts(catch, 500)
    assert len(seeds) == 120
    assert sum(blind_returns(catch, seeds, 100)) >= 30 - 90


def test_the_blind_baseline_finds_the_action_that_wins_freeway():
    freeway = EnvSpec(id="FreewayNoFrameskip-v4", preprocessing="bcl")
    assert min(blind_returns(freeway, distinct_starts(freeway, 2), 300)) >= 2


def test_a_phase_keeps_what_gave_its_parents_values_their_meaning():
    parent = rb.load_model("pong-rnd-ppo")
    settings = settings_for(parent.agent, parent.env, parent, {"robust": "at", "eps": 1})
    assert (settings.gamma, settings.gae_lambda, settings.rewards) == (0.98, 0.9, "clip")
    assert settings.intrinsic_weight == pytest.approx(0.01 * (1 - 2e-6) ** 1_400_000)


def test_asking_for_a_ramp_turns_the_pacing_off():
    parent = rb.load_model("catch-dqn")
    assert not settings_for("dqn", parent.env, parent, {"robust": "at", "eps": 1, "ramp": "linear"}).pace


def test_a_resumed_phase_keeps_its_eps_and_its_good_weights():
    run = prepare_run({"from": "catch-dqn", "robust": "radial", "eps": 20, "steps": 1600, "out": "run"})
    rows = run()
    stopped = next(row for row in rows if row["eval_return"] is not None)
    rows.close()
    saved = Checkpoint.read(Path("run/checkpoint.safetensors"))
    assert (saved.progress.steps, saved.guard.good_steps) == (stopped["step"], stopped["step"])
    assert next(run())["eps"] >= stopped["eps"] > 1


@pytest.mark.parametrize(
    ("line", "folders"),
    [
        ("train --from catch-dqn --robust at --eps 5 --steps 1000000", ["run"]),
        (
            "curriculum --from catch-dqn --variant bcl-c --k 2 --phase-steps 1000000 --workers 2",
            ["run/phase-01/run-1", "run/phase-01/run-2"],
        ),
    ],
)
def test_ctrl_c_writes_a_checkpoint(line, folders):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    process = start(f"{line} --tensorboard --out run", preexec_fn=as_in_a_terminal)
    wait_until(lambda: all(Path(folder, "tensorboard").exists() for folder in folders), process)
    with pytest.raises(subprocess.TimeoutExpired):  # long enough to take steps, far too short for a checkpoint
        process.wait(2)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    assert all(Checkpoint.read(Path(folder, "checkpoint.safetensors")).progress.steps > 0 for folder in folders)


def test_tensorboard_gets_the_curve_once_across_a_resume(cli):
    for steps in (200, 400):
        cli(f"train --agent dqn --env Catch --steps {steps} --tensorboard --out run")
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("episodes")
    curve = pd.read_csv("run/curve.csv")
    assert [(event.step, event.value) for event in logged] == list(zip(curve["step"], curve["episodes"], strict=True))


@pytest.mark.parametrize("flags", ["--from catch-ppo --robust at --eps 1", "--agent dqn --env Catch"])
def test_a_dry_run_gives_a_time_and_writes_nothing(cli, flags):
    assert "days here" in cli(f"train {flags} --steps 100000000000 --dry-run --out run").out
    assert not Path("run").exists()


@pytest.mark.parametrize("parent", ["catch-dqn", "cartpole"])
def test_free_first_layer_bounds_equal_those_of_the_whole_box(parent):

    model = rb.load_model(parent) if "-" in parent else rb.train(agent="ppo", env="CartPole-v1", steps=8, out="run")
    network = model.policy.module
    obs, bounds = (
        torch.rand(4, *network.architecture.obs_shape, device=CPU),
        TrainingBounds(network, Linf(), True, False),
    )
    _, first_layer = network.encode(obs)
    assert first_layer is not None
    torch.testing.assert_close(bounds.gaps(obs, 0.02, first_layer), bounds.gaps(obs, 0.02, None), rtol=1e-4, atol=1e-4)
