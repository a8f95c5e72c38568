"""Stable-Baselines3's agents on vectors, against Stable-Baselines3 itself."""

import shutil
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, TQC
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from support import episodes_in
from torch import nn

import robustbench_rl as rb
from robustbench_rl.envs import old_physics
from robustbench_rl.play.episodes import trace_of
from robustbench_rl.spaces.discrete import Discrete

pytestmark = pytest.mark.filterwarnings("ignore")
GAME = "Acrobot-v1"


def their_traces(agent, game, episodes, max_steps, normalise=lambda obs: obs):
    env, traces = gymnasium.make(game), []
    for seed in range(episodes):
        (obs, _), actions, over = env.reset(seed=seed), [], False
        while not over and len(actions) < max_steps:
            actions.append(int(agent.predict(normalise(obs), deterministic=True)[0]))
            obs, _, over, _, _ = env.step(actions[-1])
        traces.append(trace_of(actions, Discrete(3)))
    assert len(set(traces)) > 1
    return traces


def our_traces(model, **settings):
    return rb.evaluate(model, attack="none", episodes=3, max_steps=40, workers=1, per_episode=True, **settings)[
        "trace"
    ].tolist()


def restless(agent):
    """Untrained, but with actions that depend on the observation."""
    for name, parameter in agent.policy.named_parameters():
        parameter.data = torch.randn_like(parameter) * ("bias" not in name)
        if parameter.shape[1:] == (6,):
            parameter.data[:, [0, 2]] = 0  # two cosines, which stay near 1
    return agent


@pytest.mark.parametrize(
    ("algorithm", "network"),
    [
        (DQN, {}),
        (DQN, {"net_arch": [], "activation_fn": nn.Tanh}),
        (QRDQN, {"net_arch": [9, 7, 5], "activation_fn": nn.GELU, "n_quantiles": 4}),
        (PPO, {}),
        (A2C, {"net_arch": {"pi": [8], "vf": [5, 5]}, "activation_fn": nn.PReLU}),
    ],
)
def test_a_zip_a_saved_policy_and_a_live_model_take_the_same_actions(algorithm, network):
    agent = restless(algorithm("MlpPolicy", GAME, seed=3, policy_kwargs=network))
    agent.save("model.zip")
    agent.policy.save("policy.pkl")
    expected = their_traces(agent, GAME, 3, 40)
    assert our_traces("model.zip", env=GAME) == expected
    for source in ("policy.pkl", agent.policy):
        with pytest.raises(rb.UsageError, match="is a policy alone"):
            our_traces(source, env=GAME)
        assert our_traces(source, env=GAME, normaliser="none") == expected
    assert our_traces(agent) == expected


@pytest.fixture
def normalised():
    env = VecNormalize(make_vec_env(GAME, seed=0), clip_obs=1.5)
    agent = restless(PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0).learn(64))
    agent.save("model.zip")
    env.save("stats.pkl")
    return agent, their_traces(agent, GAME, 3, 40, env.normalize_obs)


def test_vec_normalize_in_every_unit_of_eps(normalised):
    agent, expected = normalised
    for unit in ("255", "raw", "std"):
        assert our_traces("model.zip", env=GAME, normaliser="stats.pkl", eps_unit=unit) == expected
    assert our_traces(agent) == expected
    with pytest.raises(rb.UsageError, match="trained behind VecNormalize"):
        our_traces("model.zip", env=GAME)
    assert our_traces("model.zip", env=GAME, normaliser="none") != expected


def test_eps_in_standard_deviations_moves_the_normalised_observation(normalised):
    agent, shown = normalised[0], []

    class Spy(nn.Module):
        def forward(self, obs):
            shown.append(obs[0].numpy().copy())
            return obs[:, :3]

    class Down(rb.Attack):
        needs_gradients = False

        def perturb(self, victim, obs, eps, rng):
            return obs - 9

    settings = {"env": GAME, "normaliser": "stats.pkl", "episodes": 1, "max_steps": 1, "workers": 1}
    rb.evaluate(Spy(), attack=Down(), eps=0.25, skip_certified=False, eps_unit="std", **settings)
    clean = agent.get_env().normalize_obs(gymnasium.make(GAME).reset(seed=0)[0])
    statistics = agent.get_env().obs_rms
    lowest = (agent.observation_space.low - statistics.mean) / np.sqrt(statistics.var + 1e-8)
    assert any(np.allclose(each, np.maximum(clean - 0.25, lowest), atol=1e-5) for each in shown)


class Doubling(FlattenExtractor):
    def forward(self, obs):
        return 2 * super().forward(obs).sin()


def test_a_custom_extractor_is_refused_from_a_file_and_runs_live():
    agent = restless(DQN("MlpPolicy", GAME, seed=3, policy_kwargs={"features_extractor_class": Doubling}))
    agent.save("model.zip")
    agent.policy.save("policy.pkl")
    for path in ("model.zip", "policy.pkl"):
        with pytest.raises(rb.UsageError, match=r"custom features extractor .*Doubling"):
            rb.load_model(path, env=GAME)
    assert our_traces(agent) == their_traces(agent, GAME, 3, 40)


def test_what_a_file_or_a_live_model_cannot_prove_is_refused():
    PPO("MlpPolicy", GAME).save("model.zip")
    zipfile.ZipFile("model.zip").extract("policy.pth")
    with pytest.raises(rb.UsageError, match="do not show their activation"):
        rb.load_model("policy.pth", env=GAME)
    with pytest.raises(rb.UsageError, match="Pass env="):
        rb.load_model(PPO("MlpPolicy", type(gymnasium.make(GAME).unwrapped)()))


# The RL Zoo's table.
PUBLISHED = [
    (PPO, "ppo/Acrobot-v1_1", -73.5),
    (DQN, "dqn/MountainCar-v0_1", -100.8),
    (QRDQN, "qrdqn/Acrobot-v1_1", -69.1),
]


@pytest.mark.parametrize(("algorithm", "folder", "published"), PUBLISHED)
def test_the_rl_zoos_agents_from_one_command(cli, reference, algorithm, folder, published):
    path = reference / "checkpoints" / "sb3" / folder
    cli("evaluate --attack none --workers 1 --out run --model", path)
    found, game = episodes_in("run"), path.name.removesuffix("_1")
    assert found["return"].mean() == pytest.approx(published, abs=3 * found["return"].sem() + 1)

    # The zips hold pickles of the old Gym, so only their weights go into a new model.
    network = {"ppo": {}, "dqn": {"net_arch": [256, 256]}, "qrdqn": {"net_arch": [256, 256], "n_quantiles": 25}}
    agent = with_weights(algorithm("MlpPolicy", game, policy_kwargs=network[path.parent.name]), path / f"{game}.zip")
    statistics = path / game / "vecnormalize.pkl"
    normalise = VecNormalize.load(statistics, make_vec_env(game)).normalize_obs if statistics.exists() else np.asarray
    assert found["trace"][:5].tolist() == their_traces(agent, game, 5, 200, normalise)


def test_a_zoo_folder_whose_settings_change_the_game_is_refused(reference):
    shutil.copytree(reference / "checkpoints/sb3/qrdqn", "qrdqn", copy_function=shutil.copyfile)
    Path("qrdqn/Acrobot-v1_1").chmod(0o755)
    (folder := Path("qrdqn/Acrobot-v1_1/Acrobot-v1")).mkdir()
    for setting, cause in (("env_wrapper\n    - mine.Noisy", "Noisy"), ("normalize\n    - true", "--normaliser")):
        (folder / "config.yml").write_text(f"!!python/object/apply:collections.OrderedDict\n- - - {setting}\n")
        with pytest.raises(rb.UsageError, match=cause):
            rb.load_model("qrdqn/Acrobot-v1_1")


def their_return(agent, game, steps, normalise=np.asarray):
    (obs, _), total = game.reset(seed=0), 0
    for _ in range(steps):
        obs, reward, *_ = game.step(agent.predict(normalise(obs), deterministic=True)[0])
        total += reward
    return total


def our_return(model, steps, attack="none", **settings):
    table = rb.evaluate(model, attack=attack, episodes=1, max_steps=steps, workers=1, **settings)
    return table["mean"].iloc[-1]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (PPO, {}),
        (PPO, {"use_sde": True, "policy_kwargs": {"net_arch": [8], "squash_output": True}}),
        (A2C, {"use_sde": True}),
        (SAC, {"policy_kwargs": {"net_arch": [8, 8]}}),
        (SAC, {"use_sde": True, "policy_kwargs": {"net_arch": [8]}}),
        (TQC, {"policy_kwargs": {"net_arch": [8]}}),
        (TD3, {"policy_kwargs": {"net_arch": [8]}}),
        (DDPG, {"policy_kwargs": {"net_arch": [8], "activation_fn": nn.ELU}}),
    ],
)
def test_box_actions_from_a_zip_a_saved_policy_and_a_live_model(algorithm, settings):
    agent = restless(algorithm("MlpPolicy", "Pendulum-v1", seed=3, **settings))
    agent.save("model.zip")
    agent.policy.save("policy.pkl")
    expected = pytest.approx(their_return(agent, gymnasium.make("Pendulum-v1"), 20), abs=1e-3)
    for source in ("model.zip", "policy.pkl", agent):
        said = {"normaliser": "none"} if source == "policy.pkl" else {}
        assert our_return(source, 20, env="Pendulum-v1", **said) == expected


def with_weights(agent, path):
    with zipfile.ZipFile(path) as archive, archive.open("policy.pth") as weights:
        agent.policy.load_state_dict(torch.load(weights, map_location="cpu"))
    return agent


def test_the_rl_zoos_sac_agent_and_its_critic(reference):
    folder = reference / "checkpoints/sb3/sac/Pendulum-v1_1"
    agent = with_weights(
        SAC("MlpPolicy", "Pendulum-v1", use_sde=True, policy_kwargs={"net_arch": [64, 64]}), folder / "Pendulum-v1.zip"
    )
    clean = our_return(folder, 200)
    assert clean == pytest.approx(their_return(agent, gymnasium.make("Pendulum-v1"), 200), abs=1e-2)
    assert our_return(folder, 200, "critic", eps=10) < min(clean, our_return(folder, 200, "random", eps=10)) - 5


def test_the_rl_zoos_hopper_agent(reference):
    folder = reference / "checkpoints/sb3/ppo/Hopper-v3_1"
    network = {"net_arch": [256, 256], "activation_fn": nn.ReLU}
    agent = with_weights(PPO("MlpPolicy", "Hopper-v4", policy_kwargs=network), folder / "Hopper-v3.zip")
    normalise = VecNormalize.load(folder / "Hopper-v3/vecnormalize.pkl", make_vec_env("Hopper-v4")).normalize_obs
    assert our_return(folder, 60) == pytest.approx(their_return(agent, old_physics.Hopper(), 60, normalise), abs=1e-2)
