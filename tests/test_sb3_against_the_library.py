"""Every kind of Stable-Baselines3 agent, over spaces, wrappers and settings, against the library's own evaluation."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

import robustbench_rl as rb
from robustbench_rl.play.episodes import trace_of
from robustbench_rl.spaces.discrete import Discrete

pytestmark = pytest.mark.filterwarnings("ignore")

VECTOR = spaces.Box(np.float32([-3, 0, 10]), np.float32([3, 1, 20]))
SPACES = {
    "vector": VECTOR,
    "matrix": spaces.Box(-2, 2, (2, 3)),
    "discrete": spaces.Discrete(5),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-binary": spaces.MultiBinary(4),
    "dict": spaces.Dict([("z", VECTOR), ("a", spaces.Discrete(3)), ("m", spaces.Box(-1, 1, (2,)))]),
    "small image": spaces.Box(0, 255, (5, 4, 3), np.uint8),
    "image, channels first": spaces.Box(0, 255, (2, 5, 5), np.uint8),
    "grey bytes": spaces.Box(0, 255, (3, 3), np.uint8),
    "large image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
}
ACTIONS = {"discrete": spaces.Discrete(4), "box": spaces.Box(np.float32([-1, 0]), np.float32([2, 5]))}
KINDS = [
    *((algorithm, "discrete") for algorithm in (DQN, QRDQN, PPO, A2C, TRPO, MaskablePPO, RecurrentPPO)),
    *((algorithm, "box") for algorithm in (PPO, A2C, TRPO, RecurrentPPO, SAC, TQC, TD3, DDPG)),
]
OFF_POLICY = (DQN, QRDQN, SAC, TQC, TD3, DDPG)
STEPS, EPISODES = 7, 2


class Quiz(gymnasium.Env):
    """Shows random observations, and pays by the action and the step."""

    def __init__(self, observes, acts, masked=False):
        self.observation_space, self.action_space = SPACES[observes], ACTIONS[acts]
        if masked:
            self.action_masks = lambda: np.arange(4) != self.shut

    def show(self):
        self.shut = self.np_random.integers(4)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        assert not hasattr(self, "action_masks") or self.action_masks()[action]
        self.steps += 1
        reward = float(np.sum(np.sin(self.steps * (1 + np.ravel(action)) * np.arange(1, 1 + np.size(action)))))
        return self.show(), reward, self.steps == STEPS, False, {}


def random_agent(algorithm, acts, observes, rng):
    """With its game's factory, its vectorised game, and what must be said of its zip."""

    def make():
        game = Quiz(observes, acts, masked=algorithm is MaskablePPO)
        return gymnasium.wrappers.TransformReward(Monitor(game), np.sign) if clips else Monitor(game)

    def some(*choices):
        return choices[rng.integers(len(choices))]

    clips, is_image, said = some(True, False), "image" in observes, {}
    wrappers = some([], ["normalise"], ["stack"], ["normalise", "stack"], ["stack", "normalise"])
    allowed = {"vector": wrappers, "matrix": ["normalise"], "dict": ["normalise"]}.get(observes, ["stack"] * is_image)
    venv = DummyVecEnv([make])
    for wrapper in (each for each in wrappers if each in allowed):
        if wrapper == "stack":
            venv, said["frames"] = VecFrameStack(venv, 3), 3
            continue
        venv = VecNormalize(venv, clip_obs=some(1.5, 10), **{"norm_obs_keys": ["z", "m"]} if observes == "dict" else {})
        for statistics in venv.obs_rms.values() if observes == "dict" else [venv.obs_rms]:
            statistics.mean, statistics.var = (
                rng.normal(2, 3, statistics.mean.shape),
                rng.uniform(1, 30, statistics.var.shape),
            )
        venv.training = False
        venv.save(said.setdefault("normaliser", "statistics.pkl"))
    settings = {"net_arch": some([], [6], [7, 5]), "activation_fn": some(nn.Tanh, nn.ReLU, nn.ELU)}
    if is_image:
        settings["normalize_images"] = some(True, True, False)
    if algorithm is RecurrentPPO:
        settings |= {"lstm_hidden_size": 5, "n_lstm_layers": some(1, 2)} | some(
            {}, {"shared_lstm": True, "enable_critic_lstm": False}
        )
    if observes == "large image":
        settings["features_extractor_kwargs"] = {"features_dim": 8}
    more = {"buffer_size": 10} if algorithm in OFF_POLICY else {}
    if acts == "box" and algorithm not in (TD3, DDPG) and settings["net_arch"] and some(True, False):
        more["use_sde"] = True
        settings |= {"squash_output": some(True, False)} if algorithm not in OFF_POLICY else {}
    policy = {"dict": "MultiInput", "large image": "Cnn"}.get(observes, "Mlp") + "Lstm" * (algorithm is RecurrentPPO)
    agent = algorithm(f"{policy}Policy", venv, policy_kwargs=settings, seed=0, **more)
    for name, parameter in agent.policy.named_parameters():  # so that actions depend on what is seen
        inputs = parameter[0].numel() if parameter.ndim > 1 else 100
        parameter.data = torch.randn_like(parameter) / inputs**0.5 if "log_std" not in name else parameter.data
    return agent, make, said


def their_episodes(agent, episodes=EPISODES):
    """The return and the actions of each."""
    found, venv = [], agent.get_env()
    for seed in range(episodes):
        actions = []
        venv.seed(seed)
        evaluate = evaluate_masked if isinstance(agent, MaskablePPO) else evaluate_policy
        (total,), _ = evaluate(
            agent,
            venv,
            1,
            return_episode_rewards=True,
            callback=lambda now, _, seen=actions: seen.append(now["actions"][0]),
        )
        found.append((total, actions))
    return found


def our_episodes(model, **settings):
    chosen = {"attack": "none", "episodes": EPISODES, "workers": 1} | settings
    return rb.evaluate(model, per_episode=True, **chosen)


@pytest.mark.parametrize(("number", "kind"), list(enumerate(KINDS)), ids=[f"{a.__name__}-{b}" for a, b in KINDS])
def test_the_same_actions_and_return_as_the_librarys_evaluation(number, kind, monkeypatch):
    """Each kind meets vectors and two other spaces."""
    monkeypatch.setattr("robustbench_rl.envs.gym_sources._PROBED_STEPS", 15)
    (algorithm, acts), rng, others = kind, np.random.default_rng(number), list(SPACES)[1:]
    for observes in ("vector", others[2 * number % 9], others[(2 * number + 1) % 9]):
        if (algorithm, observes) == (RecurrentPPO, "multi-discrete"):  # which the library cannot build
            observes = "dict"
        agent, make, said = random_agent(algorithm, acts, observes, rng)
        agent.save("model.zip")
        theirs = their_episodes(agent)
        for source, options in ((agent, {}), ("model.zip", said)):
            if algorithm is MaskablePPO and ("image" in observes or observes == "grey bytes"):
                with pytest.raises(rb.UsageError, match="masks need"):
                    our_episodes(source, env=make, **options)
                continue
            ours = our_episodes(source, env=make, **options)
            assert ours["return"].tolist() == pytest.approx([total for total, _ in theirs], abs=5e-3), (observes, said)
            if acts == "discrete":
                assert ours["trace"].tolist() == [trace_of(actions, Discrete(4)) for _, actions in theirs]
        Path("statistics.pkl").unlink(missing_ok=True)


def test_attacks_keep_to_the_mask_and_cannot_change_it():
    agent, make, _ = random_agent(MaskablePPO, "discrete", "multi-binary", np.random.default_rng(0))

    class AllOnes(rb.Attack):
        needs_gradients = False

        def perturb(self, victim, obs, eps, rng):
            return torch.ones_like(obs)

    rows = our_episodes(agent, env=make, attack=["pgd", "standard", AllOnes()], eps=255)  # Quiz asserts its mask
    assert rows.query("attack == 'pgd'")["flips"].min() > 0
    agent.policy.save("policy.pkl")
    assert rb.load_model("policy.pkl", env=make).env.masks


def test_a_live_model_that_predicts_otherwise_is_refused():
    class Contrary(PPO):
        def predict(self, *arguments, **settings):
            action, state = super().predict(*arguments, **settings)
            return 1 - action, state

    agent = Contrary("MlpPolicy", "CartPole-v1", seed=0)
    agent.policy.action_net.weight.data *= 100
    with pytest.raises(rb.UsageError, match="chooses other actions"):
        rb.load_model(agent)


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "game", "steps"),
    [
        (PPO, "CartPole-v1", 64),
        (DQN, "CartPole-v1", 96),
        (DQN, "MountainCar-v0", 200),
        (SAC, "Pendulum-v1", 150),
        (SAC, "Pendulum-v1", 200),
    ],
)
def test_a_lost_normaliser_is_asked_for(algorithm, game, steps, normalised):
    """200 steps end an episode of Pendulum and of MountainCar."""
    venv = make_vec_env(game, seed=1)
    brief = {"n_steps": 64, "n_epochs": 1} if algorithm is PPO else {"learning_starts": 1000, "buffer_size": 500}
    algorithm("MlpPolicy", VecNormalize(venv) if normalised else venv, seed=1, **brief).learn(steps).save("model.zip")
    for source in ("model.zip", algorithm.load("model.zip")):
        if normalised:
            with pytest.raises(rb.UsageError, match="trained behind VecNormalize"):
                rb.load_model(source, env=game)
        assert rb.load_model(source, env=game, **{"normaliser": "none"} if normalised else {}).env.normaliser is None


def test_a_wrapper_that_changed_the_space_is_missed():
    trained_on = partial(gymnasium.wrappers.RescaleObservation, min_obs=np.float32(0), max_obs=np.float32(1))
    agent = PPO("MlpPolicy", trained_on(gymnasium.make("Acrobot-v1")))
    agent.save("model.zip")
    with pytest.raises(rb.UsageError, match="was trained on observations in"):
        rb.load_model("model.zip", env="Acrobot-v1")
    with pytest.raises(rb.UsageError, match="trained with RescaleObservation"):
        rb.load_model(agent, env="Acrobot-v1")


def zoo_folder(agent, env_id, config, **arguments):
    name = env_id.replace("/", "-")
    (folder := Path("algo", f"{name}_1", name)).mkdir(parents=True)
    agent.save(folder.parent / f"{name}.zip")
    (folder / "config.yml").write_text(yaml.dump(config))
    (folder / "args.yml").write_text(yaml.dump({"env": env_id, **arguments}))
    return folder.parent


def test_a_zoo_folders_time_feature_and_stack_are_used():
    venv = VecFrameStack(make_vec_env("Pendulum-v1", wrapper_class=TimeFeatureWrapper), 2)
    agent = PPO("MlpPolicy", venv, seed=0)
    agent.policy.action_net.weight.data *= 100
    config = {"env_wrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper", "frame_stack": 2}
    expected = [total for total, _ in their_episodes(agent)]
    for source in (zoo_folder(agent, "Pendulum-v1", config), agent):
        assert our_episodes(source)["return"].tolist() == pytest.approx(expected, rel=1e-3)


@pytest.fixture(scope="module")
def walks_up():
    venv = VecFrameStack(make_atari_env("FreewayNoFrameskip-v4", env_kwargs={"difficulty": 1}), 4)
    agent = DQN("CnnPolicy", venv, buffer_size=1, policy_kwargs={"features_extractor_kwargs": {"features_dim": 4}})
    agent.q_net.q_net[0].bias.data = torch.tensor([0.0, 99.0, 0.0])
    return agent


ATARI = "stable_baselines3.common.atari_wrappers.AtariWrapper"


@pytest.mark.parametrize(
    ("env_id", "wrapper", "make", "named"),
    [
        ("FreewayNoFrameskip-v4", ATARI, {"difficulty": 1}, "difficulty=1"),
        ("FreewayNoFrameskip-v4", {ATARI: {"frame_skip": 2}}, None, "frame_skip=2"),
        ("FreewayNoFrameskip-v4", "mine.Blur", None, "Blur"),
        ("ALE/Freeway-v5", ATARI, None, "frameskip"),
        ("ALE/Freeway-v5", {ATARI: {"clip_reward": False}}, {"frameskip": 1}, None),
    ],
)
def test_a_zoo_folders_atari_settings_are_ours_or_refused(walks_up, env_id, wrapper, make, named):
    folder = zoo_folder(walks_up, env_id, {"env_wrapper": [wrapper], "frame_stack": 4}, env_kwargs=make)
    if named is None:
        assert rb.load_model(folder).env.id == env_id
        return
    with pytest.raises(rb.UsageError, match=named):
        rb.load_model(folder)


def test_a_live_atari_model_and_a_bare_zip_are_held_to_the_same(walks_up):
    with pytest.raises(rb.UsageError, match="difficulty=1"):
        rb.load_model(walks_up, env="Freeway")
    walks_up.save("model.zip")
    with pytest.raises(rb.UsageError, match="skips 16 frames"):
        rb.load_model("model.zip", env="ALE/Freeway-v5")
    assert rb.load_model("model.zip", env="ALE/Freeway-v5", preprocessing="sb3").env.preprocessing == "sb3"


def test_a_factory_with_the_atari_wrapper_gives_whole_games_and_raw_scores(monkeypatch):
    monkeypatch.setattr("robustbench_rl.envs.gym_sources._PROBED_STEPS", 5)

    def make():
        return AtariWrapper(Monitor(gymnasium.make("AsterixNoFrameskip-v4")))

    venv = VecFrameStack(DummyVecEnv([make]), 2)
    agent = DQN("CnnPolicy", venv, buffer_size=1, policy_kwargs={"features_extractor_kwargs": {"features_dim": 4}})
    agent.q_net.q_net[0].bias.data[0] = 99
    agent.save("model.zip")
    ((total, _),) = their_episodes(agent, 1)
    monkeypatch.setattr(
        "robustbench_rl.evaluation.blind._BlindPlayer.returns", lambda _, action, seeds: [0.0] * len(seeds)
    )
    monkeypatch.setattr("robustbench_rl.evaluation.blind._TRIAL_STEPS", -1)
    assert total >= 50  # clipped, each catch would count 1
    assert our_episodes("model.zip", env=make, frames=2, episodes=1)["return"].item() == total


@pytest.mark.parametrize(
    ("folder", "published", "contacts"), [("trpo/Ant-v3_1", 4982, False), ("ppo/Walker2d-v3_1", 3479, None)]
)
def test_old_robots_of_the_zoo_score_as_published(reference, folder, published, contacts):
    model = rb.load_model(reference / "checkpoints/sb3" / folder)
    assert model.env.contact_forces is contacts
    assert our_episodes(model, episodes=4)["return"].median() == pytest.approx(published, rel=0.2)


def test_an_ant_that_saw_contact_forces_gets_them(reference):
    assert rb.load_model(reference / "checkpoints/sb3/a2c/Ant-v3_1").env.contact_forces is None
    rb.register_games()
    SAC("MlpPolicy", gymnasium.make("robustbench_rl/Ant-v3"), buffer_size=1).save("model.zip")
    with pytest.raises(rb.UsageError, match="--no-contact-forces"):
        rb.load_model("model.zip", env="Ant-v3")
    model = rb.load_model("model.zip", env="Ant-v3", contact_forces=False, eps_unit="raw")
    assert model.env.contact_forces is False


def test_a_factory_can_wrap_an_old_robot_but_not_pass_off_a_new_one(reference):
    folder = reference / "checkpoints/sb3/ppo/Walker2d-v3_1"
    brief = {"episodes": 1, "max_steps": 50}
    wrapped = our_episodes(folder, env=lambda: TimeFeatureWrapper(gymnasium.make("Walker2d-v3")), **brief)
    assert wrapped["return"].item() == pytest.approx(our_episodes(folder, **brief)["return"].item())
    with pytest.raises(rb.UsageError, match="other masses"):
        rb.load_model(folder, env=lambda: TimeFeatureWrapper(gymnasium.make("Walker2d-v4")))
