import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import PROCGEN_GAMES, canonical
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import UsageError


def play(env, seed, actions):
    return np.stack([env.reset(seed), *(env.step(action).obs for action in actions)])


def test_standard_preprocessing_is_gymnasiums():
    ours = make_env(EnvSpec(id="BreakoutNoFrameskip-v4", preprocessing="standard"))
    theirs = FrameStackObservation(AtariPreprocessing(gymnasium.make("BreakoutNoFrameskip-v4"), noop_max=0), 4)
    theirs.reset(seed=0)
    for _ in range(3):
        theirs.unwrapped.ale.act(0)
    ours.start(noops=3)
    for step, action in enumerate(np.random.default_rng(0).integers(4, size=60).tolist()):
        obs, expected = ours.step(action).obs, theirs.step(action)[0]
        if step >= 3:  # the stacks now hold only frames that both have seen
            np.testing.assert_array_equal(obs, expected)


def test_v1_frames_are_block_means_of_the_last_three_screens():
    ours = make_env(EnvSpec(id="RoadRunnerNoFrameskip-v4", preprocessing="v1"))
    raw = gymnasium.make("RoadRunnerNoFrameskip-v4")
    raw.reset(seed=0)
    ours.start(noops=5)
    actions = np.random.default_rng(0).integers(18, size=40).tolist()
    screens = [raw.step(action)[0] for action in [0] * 5 + [a for a in (1, 2, *actions) for _ in range(4)]]
    obs = [ours.step(action).obs for action in actions][-1]
    expected = np.max(screens[-3:], axis=0)[34:194].reshape(80, 2, 80, 2, 3).mean((1, 3, 4)) / 255
    assert ours.actions == 18
    np.testing.assert_allclose(obs[0], expected, atol=1e-6)


@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "ALE/Pong-v5", "Catch", "CartPole-v1", "procgen:maze"])
def test_an_episode_depends_only_on_its_seed(env_id):
    env = make_env(EnvSpec(id=env_id))
    actions = [0, 1] * 5 if env.actions < 4 else [2, 3, 3] * 15
    first, other = play(env, 1, actions), play(env, 2, actions)
    np.testing.assert_array_equal(play(env, 1, actions), first)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("game", ["Qbert", "Amidar"])
def test_the_last_game_does_not_show_in_the_first_frame(game):
    env = make_env(EnvSpec(id=f"{game}NoFrameskip-v4", preprocessing="standard"))
    first = env.start(noops=1)
    for step in range(60):
        env.step(step % env.actions)
    np.testing.assert_array_equal(env.start(noops=1), first)


@pytest.mark.parametrize(("env_id", "preprocessing"), [("QbertNoFrameskip-v4", "sb3"), ("ALE/Qbert-v5", "bcl")])
def test_a_game_that_nobody_watches_plays_out_alike(env_id, preprocessing):
    watched, unwatched = (make_env(EnvSpec(id=env_id, preprocessing=preprocessing)) for _ in range(2))
    unwatched.disable_rendering()
    watched.reset(0)
    unwatched.reset(0)
    rng, total, ended = np.random.default_rng(0), 0, False
    while not ended:
        _, reward, ended, truncated, _ = watched.step(action := watched.action_space.random(rng))
        assert unwatched.step(action)[1:4] == (reward, ended, truncated)
        total += reward
    assert total > 0


def test_sticky_actions_are_what_the_v5_id_means():
    actions = [2, 3] * 30
    plain, sticky = (play(make_env(EnvSpec(id=name)), 0, actions) for name in ("PongNoFrameskip-v4", "ALE/Pong-v5"))
    assert not np.array_equal(plain, sticky)


@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "ALE/Pong-v5"])
def test_a_snapshot_replays_exactly(env_id):
    env, actions = make_env(EnvSpec(id=env_id, preprocessing="standard")), [2, 2, 3, 0, 1] * 10
    play(env, 0, actions)
    snapshot, runs = env.snapshot(), []
    for _ in range(2):
        env.restore(snapshot)
        runs.append(np.stack([env.step(action).obs for action in actions]))
    np.testing.assert_array_equal(*runs)


def test_equal_start_keys_mean_equal_games():
    env, games = make_env(EnvSpec(id="FreewayNoFrameskip-v4")), {}
    for seed in range(30):
        frames = play(env, seed, [1] * 5)
        np.testing.assert_array_equal(games.setdefault(env.start_key(seed), frames), frames)
    assert 10 < len(games) < 30


@pytest.mark.parametrize("game", PROCGEN_GAMES)
def test_every_procgen_game_runs_in_both_modes(game):
    for mode in ("", ":hard"):
        frames = play(make_env(EnvSpec(id=f"procgen:{game}{mode}")), 7, [4])
        assert frames.shape == (2, 3, 64, 64)
        assert frames.std() > 0


def test_hard_procgen_levels_differ_from_easy_ones():
    easy, hard = (make_env(EnvSpec(id=name)).reset(7) for name in ("procgen:maze", "procgen:maze:hard"))
    assert not np.array_equal(easy, hard)


@pytest.mark.parametrize(("towards", "outcomes"), [(1, {1.0}), (-1, {1.0, -1.0})])
def test_catch_can_always_be_won_and_is_otherwise_lost(towards, outcomes):
    env, returns = make_env(EnvSpec(id="Catch")), set()
    for seed in range(200):
        obs, total = env.reset(seed), 0.0
        for _ in range(11):
            ball, paddle = (np.nonzero(part > 128)[-1].mean() for part in (obs[0, :-2], obs[0, -2:]))
            obs, reward, terminated, *_ = env.step(1 + towards * int(np.sign(ball - paddle)))
            total += reward
        assert terminated
        returns.add(total)
    assert returns == outcomes


def test_vectors_are_mapped_by_their_range():
    raw = gymnasium.make("MountainCar-v0").reset(seed=3)[0]
    obs = make_env(EnvSpec(id="MountainCar-v0")).reset(3)
    np.testing.assert_allclose(obs, [(raw[0] + 1.2) / 1.8, 0.5], atol=1e-6)
    np.testing.assert_allclose(
        make_env(EnvSpec(id="MountainCar-v0", low=(-2,), high=(2,))).reset(3), raw / 4 + 0.5, atol=1e-6
    )


def test_discrete_observations_are_one_hot():
    assert make_env(EnvSpec(id="FrozenLake-v1")).reset(0).tolist() == [1] + [0] * 15


class Observes(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0, True, False, {}


def test_images_go_channels_first_and_unbounded_vectors_need_a_range():
    spaces = {
        "Picture-v0": gymnasium.spaces.Box(0, 255, (8, 10, 3), np.uint8),
        "Open-v0": gymnasium.spaces.Box(-np.inf, np.inf, (2,)),
    }
    for name, space in spaces.items():
        gymnasium.register(name, Observes, kwargs={"space": space})
    assert describe(EnvSpec(id="Picture-v0")).obs_shape == (3, 8, 10)
    with pytest.raises(UsageError, match="--obs-low"):
        describe(EnvSpec(id="Open-v0"))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("catch", "Catch"),
        ("pong", "PongNoFrameskip-v4"),
        ("ale/bankheist-v5", "ALE/BankHeist-v5"),
        ("Procgen:FruitBot:easy", "procgen:fruitbot"),
    ],
)
def test_spellings(typed, meant):
    assert canonical(typed) == meant
