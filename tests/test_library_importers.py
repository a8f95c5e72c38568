"""Stable-Baselines3 and CleanRL checkpoints, against Stable-Baselines3's own models and wrappers."""

import json
import zipfile
from pathlib import Path

import cv2
import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from torch import nn

import robustbench_rl as rb
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import make_env
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.zoo.inert import torch_files

GAME, NOOPS = "BreakoutNoFrameskip-v4", 7


def emulator():
    env = atari_wrappers.NoopResetEnv(gymnasium.make(GAME))
    env.override_num_noops = NOOPS
    return env


def their_game():
    return VecFrameStack(DummyVecEnv([lambda: atari_wrappers.AtariWrapper(emulator(), noop_max=0)]), 4)


def cleanrl_game():
    """The wrappers of CleanRL's dqn_atari.py, in its order. Its Gymnasium 0.29 makes frames grey with OpenCV."""
    env = atari_wrappers.FireResetEnv(atari_wrappers.EpisodicLifeEnv(atari_wrappers.MaxAndSkipEnv(emulator(), 4)))
    env, grey = gymnasium.wrappers.ResizeObservation(env, (84, 84)), gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    env = gymnasium.wrappers.TransformObservation(env, lambda obs: cv2.cvtColor(obs, cv2.COLOR_RGB2GRAY), grey)
    return DummyVecEnv([lambda: gymnasium.wrappers.FrameStackObservation(env, 4)])


def side_by_side(theirs, preprocessing):
    ours = make_env(EnvSpec(id=GAME, preprocessing=preprocessing))
    ours.reset(0)
    pairs, lives_lost = [(ours.start(NOOPS), theirs.reset()[0])], 0
    for action in np.random.default_rng(0).integers(4, size=70).tolist():
        obs, _, ended, _ = theirs.step([action])
        pairs.append((ours.step(action).obs, obs[0]))
        lives_lost += ended[0]
    assert lives_lost
    return map(np.stack, zip(*pairs, strict=True))


@pytest.fixture(scope="module")
def frames():
    ours, theirs = side_by_side(their_game(), "sb3")
    return ours, theirs


def test_the_frames_of_stable_baselines(frames):
    np.testing.assert_array_equal(frames[0], frames[1].transpose(0, 3, 1, 2))


def test_the_frames_of_cleanrl():
    ours, theirs = side_by_side(cleanrl_game(), "cleanrl")
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (DQN, {"buffer_size": 1}),
        (QRDQN, {"buffer_size": 1, "policy_kwargs": {"n_quantiles": 5}}),
        (PPO, {"n_steps": 2, "batch_size": 2}),
        (PPO, {"n_steps": 2, "batch_size": 2, "policy_kwargs": {"net_arch": [16], "activation_fn": nn.ELU}}),
        (A2C, {"policy_kwargs": {"share_features_extractor": False}}),
    ],
)
def test_a_saved_model_takes_the_same_actions(algorithm, settings, frames):
    settings["policy_kwargs"] = settings.get("policy_kwargs", {}) | {"features_extractor_kwargs": {"features_dim": 32}}
    theirs = algorithm("CnnPolicy", their_game(), seed=0, **settings)
    obs = np.concatenate([frames[0][::8], 255 * (torch.rand(40, 4, 84, 84) < 0.003).byte().numpy()])
    for name, parameter in theirs.policy.named_parameters():  # so that the action depends on the frame
        parameter.data = torch.zeros_like(parameter) if "bias" in name else parameter.data - parameter.data.mean()
    theirs.save("model.zip")
    expected = theirs.predict(obs.transpose(0, 2, 3, 1), deterministic=True)[0].tolist()
    ours = rb.load_model("model.zip", env=GAME)
    assert ours.env.preprocessing == "sb3"
    assert ours.policy.scores(to_tensor(obs), None).argmax(1).tolist() == expected
    assert len(set(expected)) > 1
    with pytest.raises(rb.UsageError, match="4 actions"):
        rb.load_model("model.zip", env="FreewayNoFrameskip-v4")


def test_a_cleanrl_model():
    convs = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()]
    network, obs = (
        nn.Sequential(*convs, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4)),
        torch.rand(2, 4, 84, 84),
    )
    torch.save(network.state_dict(prefix="network."), "dqn_atari.cleanrl_model")
    ours = rb.load_model("dqn_atari.cleanrl_model", env=GAME)
    assert ours.env.preprocessing == "cleanrl"
    torch.testing.assert_close(ours.policy.scores(obs, None), network(obs))


class Trap:
    def __reduce__(self):
        return Path("ran").touch, ()


def archive(weights, **data):
    torch.save(weights, "policy.pth")
    with zipfile.ZipFile("model.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.write("policy.pth")
        file.writestr("data", json.dumps({"action_space": {"n": "4"}} | data))
    return "model.zip"


def test_archives_that_are_refused(monkeypatch):
    def refused(path, cause):
        with pytest.raises(rb.UsageError, match=cause):
            rb.load_model(path, env=GAME)

    refused(archive({"action_net.weight": Trap()}), "holds no weights")
    assert not Path("ran").exists()
    PPO("MlpPolicy", "CartPole-v1").save("mlp.zip")
    refused("mlp.zip", "Change --env")
    monkeypatch.setattr(torch_files, "MAX_CHECKPOINT_BYTES", 100_000)
    assert Path(archive({"w": torch.zeros(100_000)})).stat().st_size < 100_000
    refused("model.zip", "unpacks to more than")
