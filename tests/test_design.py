"""The seams that docs/architecture.md promises, tried as a user would. Import-linter holds the layers."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support import episodes_in
from torch import nn

import robustbench_rl as rb
from robustbench_rl.cli.main import main
from robustbench_rl.specs.catalogue import ATTACKS, DEFENCES, THREATS
from robustbench_rl.specs.learners import LEARNER_SETTINGS
from robustbench_rl.specs.migrate import migrated
from robustbench_rl.specs.presets import PRESETS
from robustbench_rl.training.checkpoint import Checkpoint

L2 = """
import robustbench_rl as rb

def length(values):
    return values.flatten(1).norm(dim=1).view(-1, *[1] * (values.ndim - 1))

class L2(rb.Norm):
    def project(self, change, radius):
        return change * (radius / length(change).clamp(min=1e-12)).clamp(max=1)

    def steepest(self, gradient):
        return gradient / length(gradient)
"""


class OneChoice(gymnasium.Env):
    """Action 0 wins."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.full(4, 0.5, np.float32), {}

    def step(self, action):
        return np.full(4, 0.5, np.float32), float(action == 0), True, False, {}


def linear_policy():
    """A change of length 20/255 flips it. Sign steps would need 26 in that norm, and 13 in L-infinity."""
    layer, weights = nn.Linear(4, 2), torch.tensor([4.0, 1, 1, 1])
    layer.weight.data = torch.stack([0 * weights, weights])
    layer.bias.data = torch.stack([weights.sum() / 2 + weights.norm() * 20 / 255, torch.tensor(0.0)])
    return layer


def test_pgd_and_apgd_search_a_users_norm():
    Path("l2.py").write_text(L2)
    attacks = ["pgd", "apgd-ce", "apgd-margin", "standard"]
    table = rb.evaluate(linear_policy(), env=OneChoice, threat="l2.py:L2", attack=attacks, eps=[19.5, 20.5], workers=1)
    means = table.pivot(index="attack", columns="eps", values="mean").loc[attacks, [19.5, 20.5]]
    assert means.to_numpy().tolist() == [[1, 0]] * len(attacks)
    assert set(table["threat"]) == {"L2()"}


def test_an_attack_is_held_to_a_users_norm_and_refused_if_it_needs_another(cli):
    class SignStep(rb.Attack):
        def perturb(self, victim, obs, eps, rng):
            return obs + eps

    Path("l2.py").write_text(L2)
    table = rb.evaluate(linear_policy(), env=OneChoice, threat="l2.py:L2", attack=SignStep(), eps=21, workers=1)
    assert table.set_index("attack").loc["SignStep", ["mean", "clipped_rate"]].tolist() == [1, 1]
    for line, message in {
        "evaluate --attack ri-fgsm --eps 9": "does not work under the threat L2",
        "evaluate --attack pgd": "no default eps for the threat L2()",
        "certify --eps 9": "Bounds do not cover the threat L2()",
    }.items():
        assert message in cli(f"{line} --model catch-dqn --threat l2.py:L2", code=2).err


ACTION_NOISE = """
import torch
import robustbench_rl as rb

class Slips(rb.Threat):
    def action(self, action, eps, rng, space):
        if not space.choices:
            return action + eps * (2 * rng.uniform(action.shape[1]) - 1)
        slips, other = rng.uniform(2).unbind(1)
        return torch.where(slips < eps, (other * len(space.choices)).long(), action)
"""


def test_noise_on_actions_is_played_and_ranked_apart(cli):
    Path("slips.py").write_text(ACTION_NOISE)
    line = "evaluate --episodes 150 --model catch-dqn catch-ppo"
    cli(f"{line} --attack random --eps 1 --workers 1 --out run")
    shown = cli(f"{line} --threat slips.py:Slips --eps 0.3 1 --workers 1 --out run").out
    assert "Catch, under the threat Slips()" in shown
    table = rb.merge_results("run").set_index(["threat", "model", "attack", "eps"]).sort_index()
    slips, blind = table.loc["Slips()", "catch-dqn", "standard"], table.loc["linf", "catch-dqn", "none", 0]["blind"]
    assert slips["flip_rate"].tolist() == pytest.approx([0.3 * 2 / 3, 2 / 3], abs=0.04)
    assert slips.loc[1, "mean"] == pytest.approx(blind, abs=0.3)
    assert table.loc["linf", "catch-dqn", "worst", 1]["mean"] == 1
    assert "standard" not in table.loc["linf"].index.get_level_values("attack")
    assert table["rank_high"].max() == 2

    cli("evaluate --episodes 9 --model catch-ppo --threat slips.py:Slips --eps 0.3 --no-cache --workers 1 --out few")
    few, every = episodes_in("few"), episodes_in("run")
    assert len(few.merge(every, on=["model", "threat", "attack", "eps", "seed", "trace"])) == len(few) == 18
    Path("slips.py").write_text(ACTION_NOISE.replace("slips < eps", "slips < eps / 2"))
    assert "the threat Slips(): its code" in cli(f"{line} --threat slips.py:Slips --eps 1 --out run", code=2).err


def test_noise_reaches_box_actions_and_observations():
    class Darkness(rb.Threat):
        def observation(self, obs, eps, rng):
            return obs - eps

    Path("slips.py").write_text(ACTION_NOISE)
    still = nn.Linear(3, 1).apply(lambda layer: [nn.init.zeros_(each) for each in layer.parameters()])
    noisy = rb.evaluate(still, env="Pendulum-v1", inputs="raw", threat="slips.py:Slips", eps=1, episodes=2, workers=1)
    assert noisy["flip_rate"].iloc[1] == pytest.approx(0.8, abs=0.08)  # a flip is a move of 0.2
    dark = rb.evaluate("catch-dqn", threat=Darkness(), eps=1, episodes=60, workers=1)
    assert dark["mean"].iloc[0] == 1
    assert dark["mean"].iloc[1] < 0


RIVAL = """
import torch
import torch.nn.functional as F
import robustbench_rl as rb

class Painter(rb.Attack):
    def __init__(self, network):
        self.network = network

    def perturb(self, victim, obs, eps, rng):
        return obs + 2 * eps * (self.network(obs) + 0.6).tanh()

class Rival(rb.Defence):
    attacked_share = 0.5

    def __init__(self):
        self.painter = torch.nn.Conv2d(1, 1, 3, padding=1)
        self.optimiser = torch.optim.Adam(self.painter.parameters(), 1e-2)
        self.attack = Painter(self.painter)

    def after_step(self, step):
        kept, moved = self.rollouts, (step.shown - step.obs).abs().flatten(1).amax(1)
        kept["moved"] = torch.cat([kept.get("moved", moved[None][:0]), moved[None]])
        kept["rewards"] = kept.get("rewards", 0) + step.reward.abs().sum()
        self.optimiser.zero_grad()
        F.mse_loss(self.painter(step.shown), step.next_obs).backward()
        self.optimiser.step()

    def loss(self, batch):
        reward, discount, next_obs = batch.outcome
        assert ((reward != 0) == (discount == 0)).all()  # Catch pays only at its end
        balls = next_obs[:, 0, :, :].amax(2).argmax(1), batch.obs[:, 0, :, :].amax(2).argmax(1)
        assert (balls[0] == balls[1] + 2).all()  # the ball has fallen by one cell
        return F.cross_entropy(batch.attacked_scores, batch.scores.argmax(1))
"""


@pytest.mark.parametrize("parent", ["catch-dqn", "catch-ppo"])
def test_a_defence_trains_a_network_of_its_own_on_games_played_under_attack(cli, parent):
    def train(steps):
        line = f"train --from {parent} --robust rival.py:Rival --eps 8 --eps-start 8 --envs 4 --steps {steps} --out run"
        cli(f"{line} --no-guard --guard-episodes 5 --no-pace --no-final-attack")
        return Checkpoint.read(Path("run/checkpoint.safetensors"))

    Path("rival.py").write_text(RIVAL)
    first = train(176)
    moved = first.defence["rollouts/moved"]
    assert len(moved) == first.defence["0/0.step"] == 44
    assert moved[:, :2].numpy() == pytest.approx(8 / 255, abs=1e-6)
    assert not moved[:, 2:].any()
    assert first.defence["rollouts/rewards"] == 16

    later, weight = train(220), "hardening.defence_networks.networks.0.weight"
    assert len(later.defence["rollouts/moved"]) == later.defence["0/0.step"] >= 55
    assert torch.equal(later.defence["rollouts/moved"][:44], moved)
    assert not torch.equal(later.modules[weight], first.modules[weight])


def test_attacked_games_lower_the_return_in_training():
    def last_return(share):
        settings = {"eps": 60, "eps_start": 60, "steps": 1408, "lr": 1e-9, "guard": False, "pace": False}
        rb.train("catch-ppo", robust="at", attacked_share=share, out=f"run{share}", final_attack=False, **settings)
        return Checkpoint.read(Path(f"run{share}/checkpoint.safetensors")).progress.curve[-1]["return"]

    assert last_return(0) > 0.8
    assert last_return(1) < 0


def test_a_line_in_a_table_gives_an_attack_its_help_and_its_explanation(cli, monkeypatch, capsys):
    monkeypatch.setitem(ATTACKS, "twin", ATTACKS["fgsm"]._replace(help="The same again."))
    cli("evaluate --model catch-dqn --attack twin fgsm --eps 20 --episodes 5 --workers 1 --out run")
    assert "The same again." in Path("run/index.html").read_text()
    played = episodes_in("run").groupby("attack")["trace"].agg(list)
    assert played["twin"] == played["fgsm"] != played["none"]
    for command, entries in (("evaluate", ATTACKS | THREATS), ("train", DEFENCES)):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        text = "".join(capsys.readouterr().out.split())
        assert all(f"{name}:{entry.help}".replace(" ", "") in text for name, entry in entries.items())


def test_a_line_in_a_table_gives_a_defence_its_phases_and_its_table_in_recipes(monkeypatch):
    monkeypatch.setitem(DEFENCES, "twin", DEFENCES["radial"])
    settings = {"eps": 1, "steps": 96, "guard": False, "final_attack": False}
    twin, radial = (rb.train("catch-dqn", robust=name, out=name, **settings) for name in ("twin", "radial"))
    assert twin.sha256 == radial.sha256 != rb.load_model("catch-dqn").sha256
    Path("recipe.toml").write_text('variant = "ncl"\nloss = "twin"\neps = 1\n[twin]\nsteps = 96\nguard = false')
    rb.run_curriculum("catch-dqn", recipe="recipe.toml", workers=1, final_attack=False, out="run")
    assert rb.load_model("run/phase-01").history[-1].steps == 96


@pytest.mark.parametrize("learner", LEARNER_SETTINGS)
def test_an_older_record_has_a_value_for_every_setting(learner):
    """A new setting needs a line in earlier_defaults.toml."""
    stored = {"format": 1, "agent": learner, "settings": {}}
    wanted = {name for name, field in LEARNER_SETTINGS[learner].model_fields.items() if field.default is not None}
    assert migrated("train", stored, Path())["settings"].keys() == wanted


def test_a_changed_default_changes_no_card_and_no_later_phase_of_a_stored_curriculum(monkeypatch):
    def run(out):
        settings = {"variant": "ncl", "eps": 2, "increment": 1, "phase_steps": 64, "workers": 1, "final_attack": False}
        rb.run_curriculum("catch-ppo", recipe="recipe.toml", out=out, **settings)
        return json.loads(Path(out, "phase-02/run-1/train.json").read_text())["settings"]

    Path("recipe.toml").write_text("k = 1\n[score]\nepisodes = 8\n[train]\nguard_episodes = 8\nguard_checks = 1")
    before = run("run")
    shutil.rmtree("run/phase-02")
    monkeypatch.setitem(PRESETS["phase"]["ppo"]["catch"], "lr", 1e-5)
    monkeypatch.setattr(LEARNER_SETTINGS["ppo"].model_fields["value_weight"], "default", 0.1)
    assert run("run") == before == rb.load_model("run/phase-02").history[-1].settings
    assert run("new") == before | {"lr": 1e-5, "value_weight": 0.1}
