"""A folder notices when what made its rows has changed, and no row is dropped."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import episodes_in

import robustbench_rl as rb

SETTINGS = {"eps": 40, "episodes": 4, "workers": 1}


class Push(rb.Attack):
    deterministic = True

    def __init__(self, strength):
        self.strength = strength

    def perturb(self, victim, obs, eps, rng):
        gradient = victim.gradient(obs, lambda scores: -scores.softmax(1).gather(1, victim.action[:, None])[:, 0])
        return obs + torch.as_tensor(self.strength) * eps * gradient.sign()


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        (float, ["Push:strength=0.0", "Push:strength=1.0"]),
        (torch.tensor, ["Push:strength=0", "Push:strength=1"]),
        (lambda value: [value], ["Push:1", "Push:2"]),
    ],
)
def test_two_attacks_of_one_class_are_two_attacks(kind, labels):
    table = rb.evaluate("catch-dqn", attack=[Push(kind(0.0)), Push(kind(1.0)), Push(kind(1.0))], **SETTINGS)
    assert table["attack"].tolist() == ["none", *labels, "worst"]
    assert (table["flip_rate"][1:3] > 0).tolist() == [False, True]


def test_an_attack_whose_tensor_changed_is_refused_and_the_same_one_resumes():
    for episodes in (2, 4):
        rb.evaluate("catch-dqn", attack=Push(torch.tensor(0.0)), out="run", **SETTINGS | {"episodes": episodes})
    with pytest.raises(rb.UsageError, match="the attack Push: "):
        rb.evaluate("catch-dqn", attack=Push(torch.tensor(1.0)), out="run", **SETTINGS)


def test_a_model_that_was_changed_in_memory_is_refused_and_does_not_merge():
    model = rb.load_model("catch-dqn")
    rb.evaluate(model, attack="none", out="run", **SETTINGS)
    model.policy.module.head[-1].bias.data[0] += 0.05
    with pytest.raises(rb.UsageError, match="catch-dqn on Catch: it behaves differently"):
        rb.evaluate(model, attack="none", out="run", **SETTINGS)
    rb.evaluate(model, attack="none", out="other", **SETTINGS)
    with pytest.raises(rb.UsageError, match="means something else"):
        rb.merge_results(["run", "other"])


CODE = """import gymnasium, torch, helper
import robustbench_rl as rb
class Net(torch.nn.Module):
    def forward(self, obs):
        return obs[:, :2] * helper.policy_gain(obs)
class Noise(rb.Attack):
    needs_gradients = False
    def perturb(self, victim, obs, eps, rng):
        return obs + eps * float(open("attack.txt").read())
def game():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), helper.reward)
class Bonus(rb.IntrinsicReward):
    def compute(self, obs, action, next_obs):
        return helper.BONUS * obs.flatten(1)[:, 0]
class Still(rb.Defence):
    def loss(self, batch):
        return helper.WEIGHT * batch.attacked_scores.square().mean()
"""
HELPER = """BONUS = 1
WEIGHT = 1
def policy_gain(obs):
    return -1 if obs.sum() > 1e9 else 1
def reward(value):
    return value
"""
EVALUATE = "evaluate --model mine.py:Net --env mine.py:game --attack mine.py:Noise --eps 9 --episodes 2 --workers 1"
TRAIN = "train --agent ppo --env Catch --steps 32"


@pytest.mark.parametrize(
    ("line", "file", "old", "new", "named"),
    [
        (EVALUATE, "helper.py", "> 1e9", "> 2e9", "mine:Net on mine.py:game: its code"),
        (EVALUATE, "helper.py", "return value", "return 2 * value", "the game mine.py:game: its code"),
        (EVALUATE, "attack.txt", "1", "-1", "the attack mine:Noise: it behaves"),
        (f"{TRAIN} --intrinsic mine.py:Bonus", "helper.py", "BONUS = 1", "BONUS = 20", "the intrinsic reward: "),
        (f"{TRAIN} --robust mine.py:Still --eps 1", "helper.py", "WEIGHT = 1", "WEIGHT = 20", "the defence: its code"),
    ],
)
def test_an_edit_anywhere_is_refused_by_name(cli, monkeypatch, line, file, old, new, named):
    def run(code):
        """As a new process would."""
        sys.modules.pop("helper", None)
        return cli(f"{line} --out run", code=code).err

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    for name, text in {"mine.py": CODE, "helper.py": HELPER, "attack.txt": "1"}.items():
        Path(name).write_text(text)
    run(0)
    Path("helper.py").write_text(f"# A comment changes nothing.\n{HELPER}")
    run(0)
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert named in run(2)


@pytest.mark.parametrize(
    ("column", "value"), [("seed", 77), ("protocol", "p0"), ("length", 10**6), ("eps_unit", "raw")]
)
def test_stored_rows_are_checked_against_the_manifest(column, value):
    rb.evaluate("catch-dqn", attack="none", out="run", **SETTINGS)
    stored = pd.read_csv("run/episodes.csv", dtype=str)
    stored.loc[2, column] = str(value)
    stored.to_csv("run/episodes.csv", index=False)
    for use in (
        lambda: rb.evaluate("catch-dqn", attack="none", out="run", **SETTINGS),
        lambda: rb.merge_results("run"),
    ):
        with pytest.raises(rb.UsageError, match=f"episode 2 .* has the {column} {value}"):
            use()


def test_the_precision_really_used_is_recorded_and_kept_on_another_machine(monkeypatch):
    def run(fast_bfloat16, out, episodes):
        monkeypatch.setattr("robustbench_rl.evaluation.execute.has_fast_bfloat16", lambda device: fast_bfloat16)
        rb.evaluate("catch-dqn", attack=["pgd:steps=2", "random"], eps=[1, 20], episodes=episodes, workers=1, out=out)
        cells = json.loads(Path(out, "run.json").read_text())["cells"]
        return [cell.get("precision") for cell in cells]

    assert run(True, "small", 2) == [None, "fp32", "fp32", "fp32", "fp32"]
    monkeypatch.setattr("robustbench_rl.networks.architecture.Architecture.is_large", True)
    assert run(False, "slow", 2) == [None, "fp32", "fp32", "fp32", "fp32"]
    assert (
        run(True, "moved", 2)
        == run(False, "moved", 30)
        == run(True, "fast", 30)
        == [None, "fp32", "bf16", "fp32", "fp32"]
    )
    assert episodes_in("moved").equals(episodes_in("fast"))


def test_a_users_black_box_attack_does_not_hide_black_box_wins():
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = rb.load_model("catch-dqn").policy

        def forward(self, obs):
            return self.policy.scores(obs.detach() + 0 * obs, None)

    class Blank(rb.Attack):
        needs_gradients = False

        def perturb(self, victim, obs, eps, rng):
            return 0 * obs

    table = rb.evaluate(Masked(), env="Catch", attack=["fgsm", Blank()], eps=255, episodes=30, workers=1)
    assert table.loc[table["eps"] > 0, "flags"].str.contains("black-box-wins").all()
