"""The MuJoCo and Atari agents of other authors, against players that share no code with ours."""

import logging
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import robustbench_rl as rb
from robustbench_rl.envs import old_physics
from robustbench_rl.specs.cards import read_card, zoo_cards
from robustbench_rl.zoo.checkpoints import read_contents, read_file, under

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")
CARDS = {name: read_card(path) for name, path in zoo_cards().items()}
ROBOT_AGENTS = [name for name, card in CARDS.items() if card.download and card.env.eps_unit == "std"]


@pytest.fixture(autouse=True)
def checkpoints(_isolated, reference, monkeypatch):
    monkeypatch.setenv("ROBUSTBENCH_RL_CHECKPOINTS", str(folder := reference / "checkpoints"))
    return folder


def returns(model, attack="none", **settings):
    rows = rb.evaluate(model, attack=attack, per_episode=True, **{"episodes": 2, "workers": 1} | settings)
    return rows.loc[rows["eps"] == rows["eps"].max(), "return"].tolist()


def test_the_zoo_has_them_all_and_bundles_none():
    assert len(ROBOT_AGENTS) == 27
    assert sum("-liu" in name for name in CARDS) == 8
    for name, card in CARDS.items():
        if card.download:
            assert card.download.credit
            assert not zoo_cards()[name].with_suffix(".safetensors").exists()
    eps = {name.split("-")[0]: CARDS[name].eps for name in ROBOT_AGENTS}
    assert eps == {"hopper": (0.075,), "walker": (0.05,), "halfcheetah": (0.15,), "ant": (0.15,)}


def test_every_card_opens_its_file():
    for name in [*ROBOT_AGENTS, *(name for name in CARDS if "-liu" in name)]:
        assert rb.load_model(name).sha256 == CARDS[name].sha256


def test_the_old_masses_are_those_that_mujoco_py_printed():
    assert old_physics.Hopper().model.body_mass[1:] == pytest.approx([3.5343, 3.9270, 2.7143, 5.0894], abs=1e-4)
    assert old_physics.HalfCheetah().model.body_mass.sum() == pytest.approx(14)
    assert old_physics.Ant().observation_space.shape == (111,)


class TheirPolicy:
    def __init__(self, tensors):
        self.tensors, self.state = tensors, None
        if "lstm.weight_ih_l0" in tensors:
            self.lstm = nn.LSTM(64, 64)
            self.lstm.load_state_dict(under("lstm.", tensors))

    def layer(self, name, values):
        return nn.functional.linear(values, self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"])

    @torch.no_grad()
    def __call__(self, obs):
        if not hasattr(self, "lstm"):
            return self.layer(
                "final_mean", self.layer("affine_layers.1", self.layer("affine_layers.0", obs).tanh()).tanh()
            )
        output, self.state = self.lstm(self.layer("embedding_layer", obs)[None], self.state)
        return self.layer("output_layer", output[0])


def their_return(agent_file, adversary_file, eps, steps):
    agent, attacker = (read_contents(read_file(path), "test").tensors for path in (agent_file, adversary_file))
    policy, adversary = (
        TheirPolicy(under("policy_model.", agent)),
        TheirPolicy(under("adversary_policy_model.", attacker)),
    )
    normaliser, game, total = rb.load_model(agent_file).env.normaliser, old_physics.Hopper(), 0
    obs, _ = game.reset(seed=0)
    for _ in range(steps):
        seen = torch.tensor(np.clip((obs - normaliser.mean) / normaliser.deviation, -10, 10)).float()
        obs, reward, *_ = game.step(policy(seen + eps * adversary(seen).clamp(-1, 1)).numpy())
        total += reward
    return total


@pytest.mark.parametrize(("name", "stem"), [("hopper-ppo", "ppo"), ("hopper-ppo-atla-lstm-sa", "atla-lstm-sappo")])
def test_an_agent_and_its_adversary_play_as_in_atlas_code(checkpoints, name, stem):
    agent, adversary = (checkpoints / "mujoco" / f"{kind}-{stem}-hopper.model" for kind in ("model", "attack"))
    short = {"episodes": 1, "max_steps": 60}
    clean, attacked = (their_return(agent, adversary, eps, 60) for eps in (0, 0.075))
    assert abs(clean - attacked) > 10 * 2e-3
    assert returns(name, **short) == returns(agent, **short) == pytest.approx([clean], abs=2e-3)
    by_name, by_path = returns(name, f"{name}-adversary", **short), returns(agent, str(adversary), eps=0.075, **short)
    assert by_name == by_path == pytest.approx([attacked], abs=2e-3)


@pytest.mark.parametrize("name", ["hopper-ppo-sa", "walker-ppo-sa", "halfcheetah-ppo-wocar", "ant-ppo-pa-atla"])
def test_clean_returns_are_near_the_published_ones(name):
    assert np.median(returns(name, episodes=3)) == pytest.approx(CARDS[name].published.clean, rel=0.1)
    assert not list(Path().glob("*.TXT"))


def test_the_critic_attack_lowers_a_return():
    """Single episodes differ between CPUs, so it takes enough of them to have a standard error."""
    rows = rb.evaluate("halfcheetah-ppo", attack="critic", episodes=16, max_steps=100, workers=1)
    critic, clean = (rows[rows["attack"] == name].iloc[0] for name in ("critic", "none"))
    assert clean["mean"] - critic["mean"] > 3 * np.hypot(clean["sem"], critic["sem"])


def test_lius_agents_sample_by_default_and_win(checkpoints):
    settings = {"episodes": 2, "max_steps": 250, "attack": "none", "workers": 1, "per_episode": True}
    rows = rb.evaluate("pong-ppo-liu", **settings)
    assert rows["return"].min() >= 1
    by_path = checkpoints / "atari/log/PongNoFrameskip-v4/ppo/policy.pth"
    assert rb.evaluate(by_path, env="Pong", actions="sampled", **settings)["trace"].equals(rows["trace"])
    greedy = rb.evaluate("pong-ppo-liu", actions="greedy", **settings)
    assert set(greedy["model"]) == {"pong-ppo-liu:actions=greedy"}
    assert not greedy["trace"].equals(rows["trace"])


def test_the_wrong_robot_is_refused(checkpoints):
    for model in ("walker-ppo", checkpoints / "mujoco/model-ppo-walker.model"):  # of the same shapes
        with pytest.raises(rb.UsageError, match="trained on Walker2d-v2, not on HalfCheetah-v2"):
            rb.load_model(model, env="HalfCheetah-v2")
    with pytest.raises(rb.UsageError, match="trained on Walker2d-v2"):
        returns("halfcheetah-ppo", "walker-ppo-adversary")


def test_new_physics_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING):
        rb.load_model("hopper-ppo", env="Hopper-v3")
        assert not caplog.text
        rb.load_model("hopper-ppo", env="Hopper-v5")
    assert "other masses" in caplog.text


def test_an_unstable_simulation_is_never_scored():
    class Violent(gymnasium.Wrapper):
        def step(self, action):
            self.unwrapped.data.qvel[:] = 1e12 * (self.unwrapped.data.time > 1)
            return super().step(action)

    with pytest.raises((rb.UsageError, rb.RunError), match="unstable"):
        returns("halfcheetah-ppo", env=lambda: Violent(gymnasium.make("HalfCheetah-v5")))
    assert not list(Path().glob("*.TXT"))


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    assert "robustbench-rl[mujoco]" in cli("evaluate --model hopper-ppo", code=2).err
