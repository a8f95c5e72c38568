"""Phases under other threats than L-infinity."""

import json
from pathlib import Path

import pytest
import torch

import robustbench_rl as rb
from robustbench_rl.bounds.backends import TrainingBounds
from robustbench_rl.results.noise import beats
from robustbench_rl.specs.catalogue import THREATS
from robustbench_rl.threats.l2 import L2

BRIEF = {"final_attack": False, "guard": False, "guard_episodes": 2}


@pytest.mark.parametrize(
    ("parent", "robust", "threat", "eps", "attack"),
    [
        ("catch-ppo", "at", "l2", 100, "effect"),
        ("catch-dqn", "radial", "l2", 100, "effect"),
        ("catch-ppo", "at", "shift", 1, "greedy"),
        ("catch-dqn", "at", "action", 0.1, "beam:width=2"),
    ],
)
def test_a_default_phase_raises_the_return_under_its_threat(parent, robust, threat, eps, attack):
    hardened = rb.train(parent, robust=robust, threat=threat, eps=eps, out="run", final_attack=False)
    rows = rb.evaluate(
        [parent, hardened], threat=threat, eps=eps, attack=attack, episodes=80, per_episode=True, workers=1
    )
    returns = rows[rows["eps"] > 0].groupby("model")["return"].agg(list)
    assert beats(returns["run"], returns[parent])


@pytest.mark.parametrize("threat", [name for name in THREATS if name != "linf"])
def test_adversarial_training_takes_every_threat(threat):
    on_a_robot = threat in ("mass", "friction")
    for parent in ["hopper-ppo-bcl"] if on_a_robot else ["catch-ppo", "catch-iqn"]:
        eps, settings = (
            THREATS[threat].eps.usual[2],
            {"steps": 128, "max_steps": 11, "envs": 4, "threat": threat, **BRIEF},
        )
        small, large = (
            rb.train(parent, robust="at", eps=size, eps_start=size, out=f"{parent}-{size}", **settings)
            for size in (eps / 2 if threat not in ("l0", "shift", "delay") else 1, eps)
        )
        assert small.sha256 != large.sha256
        assert large.history[-1].settings["threat"] == threat


def test_training_bounds_under_l2_are_sound_and_agree_on_both_paths():
    network, obs = rb.load_model("catch-dqn").policy.module, torch.rand(4, 1, 24, 24) * 0.5 + 0.25
    bounds = TrainingBounds(network, L2(), margins=True, clip_box=False)
    gaps = bounds.gaps(obs, 0.1, network.encode(obs)[1])
    torch.testing.assert_close(gaps, bounds.gaps(obs, 0.1, None), rtol=1e-3, atol=1e-3)
    point = obs.clone().requires_grad_()
    (gradient,) = torch.autograd.grad((network(point) @ torch.tensor([1.0, -1, 0])).sum(), point)
    scores = network(obs + 0.1 * L2().steepest(gradient))
    assert (scores[:, :, None] - scores[:, None] <= gaps + 1e-5).all()


DIM = """
import robustbench_rl as rb

class Dim(rb.Threat):
    def observation(self, obs, eps, rng):
        return obs * (1 - eps)
"""


def test_a_phase_takes_a_users_threat_and_notices_when_it_changes(cli):
    Path("dim.py").write_text(DIM)
    line = "train --from catch-ppo --robust at --threat dim.py:Dim --eps 0.5 --steps 352 --guard-episodes 4 --out run"
    assert "--threat FILE.py:Dim" in cli(line).out
    assert "--threat dim.py:Dim" in rb.load_model("run").history[-1].command
    Path("dim.py").write_text(DIM.replace("1 - eps", "1 + eps"))
    assert "the threat" in cli(line, code=2).err


def test_a_curriculum_trains_and_scores_under_its_threat(cli):
    Path("recipe.toml").write_text(
        "[score]\nepisodes = 6\nattacks = ['greedy']\n[train]\nguard = false\nguard_episodes = 4"
    )
    line = "curriculum recipe.toml --from catch-ppo --variant ncl --threat shift --eps 2 --phase-steps 352 --workers 1"
    assert "--eps 2 --threat shift" in cli(f"{line} --no-final-attack --out run").out
    phases = [json.loads(path.read_text())["settings"] for path in sorted(Path("run").glob("phase-*/run-1/train.json"))]
    assert [(phase["threat"], phase["eps"]) for phase in phases] == [("shift", 1), ("shift", 2)]
    assert json.loads(Path("run/scores.json").read_text())["returns"]["parent"].keys() >= {"0"}
