"""Ordinary ways to write a game give the right number, or a message that names the cause."""

import random
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pandas.testing import assert_frame_equal
from support import dueling_state, episodes_in, start
from torch import nn

import robustbench_rl as rb
from robustbench_rl.envs.base import Env, EnvSpec, Repeats
from robustbench_rl.envs.registry import make_env
from robustbench_rl.user_code.generators import GlobalGenerators


class Lamps(gymnasium.Env):
    """One of two lamps is lit, at [..., lamp]. Pressing its button pays 1, eight times."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, choose=None):
        self.observation_space = space or spaces.Box(0, 1, (2,))
        self.choose = choose or (lambda game: game.np_random.integers(2))

    def look(self):
        self.lamp, obs = int(self.choose(self)), np.zeros(self.observation_space.shape, self.observation_space.dtype)
        obs[..., self.lamp] = self.observation_space.high.flat[0]
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.presses = 0
        return self.look(), {}

    def step(self, action):
        self.presses, paid = self.presses + 1, float(action == self.lamp)
        return self.look(), paid, self.presses == 8, False, {}


class Watcher(nn.Module):
    """Needs channels first, and a lit lamp to be near 1."""

    def __init__(self, axes=2):
        super().__init__()
        self.axes = axes

    def forward(self, obs):
        assert obs.ndim == self.axes
        second = obs[:, 1].reshape(len(obs), -1).amin(1)
        return torch.stack([0.6 - second, second - 0.6], 1)


def play(policy, env, **settings):
    return rb.evaluate(policy, env=env, **{"attack": "none", "episodes": 12, "workers": 1} | settings)


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (spaces.Box(0, 255, (5, 5, 3), np.uint8), {}),
        (spaces.Box(0, 3, (5, 5, 2), np.uint8), {}),
        (spaces.Box(0, 7, (5, 5, 2), np.float32), {}),
        (spaces.Box(0, 1, (5, 5, 2), np.bool_), {}),
        (spaces.Box(0, 1, (4, 4, 9), np.uint8), {"channels": "last"}),
    ],
)
def test_an_image_takes_its_range_from_its_space(space, settings):
    assert play(Watcher(4), lambda: Lamps(space), **settings)["mean"].item() == 8


def test_a_doubtful_channel_axis_is_asked_for():
    def load(**options):
        policy = nn.Sequential(nn.Conv2d(9, 2, 4), nn.Flatten())
        return rb.load_model(policy, env=lambda: Lamps(spaces.Box(0, 1, (4, 4, 9), np.uint8)), **options)

    with pytest.raises(rb.UsageError, match="Settle it with --channels"):
        load()
    assert load(channels="last").env.channels == "last"


def test_a_policy_that_takes_a_float_image_flat_still_gets_it_flat():
    assert rb.load_model(nn.Linear(50, 2), env=lambda: Lamps(spaces.Box(0, 1, (5, 5, 2)))).env.channels is None


GAME_FILE = """import gymnasium, numpy as np, torch
print("imported", file=open("imports.txt", "a"))
def make():
    env = gymnasium.make("CartPole-v1", max_episode_steps=7)
    return gymnasium.wrappers.TransformReward(env, lambda reward: 3 * reward)
gymnasium.register("Mine-v0", make)
def policy():
    return torch.nn.Linear(4, 2)
"""


@pytest.mark.parametrize("env", ["mine.py:make", "mine:make", "mine:Mine-v0"])
def test_a_game_with_wrappers_from_a_file_that_is_run_once(cli, env):
    Path("mine.py").write_text(GAME_FILE)
    cli(f"evaluate --model mine.py:policy --env {env} --attack fgsm --eps 1 --episodes 2 --workers 1")
    assert episodes_in("results/latest")["return"].tolist() == [7] * 4
    assert Path("imports.txt").read_text() == "imported\n"


def test_a_game_that_only_this_process_knows_reaches_the_workers():
    Path("mine.py").write_text(GAME_FILE)
    found = play("mine.py:policy", "mine:Mine-v0", attack=["fgsm", "random"], eps=1, episodes=2, workers=2)
    assert set(found["mean"]) == {7}
    assert Path("imports.txt").read_text() == "imported\n"


def test_a_model_trained_on_a_factory_opens_beside_it_but_runs_no_file_that_came_with_it(cli):
    Path("mine.py").write_text(GAME_FILE)
    cli("train --agent dqn --env mine.py:make --steps 64 --out run")
    assert "Running mine.py:make" in cli("evaluate --model run --attack none --episodes 1").err
    Path("run/mine.py").write_text("open('ran', 'w')")
    Path("run/model.toml").write_text(
        Path("run/model.toml").read_text().replace('"mine.py:make"', '"run/mine.py:make"')
    )
    assert "was not run" in cli("evaluate --model run --attack none --out other", code=2).err
    assert not Path("ran").exists()


def remembering():
    game = Lamps(choose=lambda game: game.own.integers(2))
    game.own = np.random.default_rng(np.random.randint(1000))
    return game


@pytest.mark.parametrize(
    "make",
    [
        lambda: Lamps(choose=lambda game: np.random.randint(2)),
        lambda: Lamps(choose=lambda game: random.randrange(2)),
        lambda: Lamps(choose=lambda game: torch.randint(2, ())),
        remembering,
    ],
)
def test_a_game_that_draws_elsewhere_is_made_to_repeat(make):
    together = play(Watcher(), make, per_episode=True)
    assert_frame_equal(play(Watcher(), make, per_episode=True, episodes=3)[["trace"]], together[["trace"]][:3])
    assert together["trace"].nunique() > 8
    assert set(together["flags"]) == {""}


class LateDraws(gymnasium.Env):
    """Some episodes draw from a global generator, but none before its seventh step."""

    observation_space, action_space = spaces.Box(-99, 99, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, draw):
        self.draw = draw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.wait = np.zeros(1), 7 + seed % 9
        return self.place, {}

    def step(self, action):
        action *= 2
        self.wait -= 1
        self.place = self.place + action + self.np_random.random() + (self.draw() if self.wait <= 0 else 0)
        return self.place, 1.0, False, self.wait < -9, {}


@pytest.mark.parametrize("from_a_snapshot", [False, True])
@pytest.mark.parametrize("draw", [lambda: np.random.randn(), lambda: random.random(), lambda: torch.rand(()).item()])
def test_games_that_draw_late_play_together_as_each_does_alone(draw, from_a_snapshot):
    spec = rb.load_model(nn.Linear(1, 1), env=lambda: LateDraws(draw), inputs="raw", eps_unit="raw").env

    def played(step_all):
        envs, seen = [make_env(spec) for _ in range(3)], []
        for env, seed in zip(envs, (8, 2, 4), strict=True):
            env.reset(seed)
        for step in range(14):
            seen.append([each.obs.item() for each in step_all(envs, [(0.01 * step,)] * 3)])
            if from_a_snapshot and step == 2:
                envs[0].restore(envs[1].snapshot())
                envs[0].redraw(5)
        return seen

    with (outside := GlobalGenerators(0)).in_use():
        together = played(make_env(spec).step_all)
    assert together == played(Env.step_all)
    assert not outside.were_drawn_from()


def test_a_loaded_model_keeps_a_registered_game_free_of_the_cost_of_swapping_generators():
    again = rb.load_model(rb.load_model("cartpole-muzero"))
    assert again.env.source.repeats == Repeats.AS_IT_IS


def test_a_game_that_cannot_be_made_to_repeat_is_flagged():
    table = play(Watcher(), lambda: Lamps(choose=lambda game: random.SystemRandom().randrange(2)))
    assert "ignores-seed" in table["flags"].item()


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize(
    "methods",
    [
        {"reset": lambda self, seed=None, options=None: Lamps.reset(self, seed=seed)[0]},
        {"reset": lambda self: Lamps.reset(self)},
        {"step": lambda self, action: (*Lamps.step(self, action)[:3], {})},
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_old_gym_api_is_named(methods, registered):
    env = type("Old", (Lamps,), methods)
    if registered:
        gymnasium.register("Old-v0", env, max_episode_steps=20)
    with pytest.raises(rb.UsageError, match="old Gym API"):
        play(Watcher(), "Old-v0" if registered else env)


def test_observations_with_text_get_advice_on_wrapping():
    def make():
        game = Lamps()
        game.observation_space = spaces.Dict({"image": game.observation_space, "mission": spaces.Space()})
        return game

    with pytest.raises(rb.UsageError, match="factory that wraps it"):
        play(Watcher(), make)


def test_actions_that_matter_only_late_are_told_apart():
    class Slow(Lamps):
        def step(self, action):
            self.presses += 1
            return np.float32([0.5, 0.55]), float(self.presses > 150 and action == 0), self.presses == 154, False, {}

    table = play(Watcher(), Slow, attack="standard", eps=30, episodes=1)
    assert table.set_index("attack")["mean"][["none", "standard"]].tolist() == [4, 0]


def test_training_gives_a_game_seeds_that_fit_in_32_bits():
    class Narrow(Lamps):
        def reset(self, *, seed=None, options=None):
            np.random.RandomState(seed)
            return super().reset(seed=seed)

    model = rb.train(agent="ppo", env=Narrow, steps=3000, out="run")
    assert play(model, None)["mean"].item() > 7


@pytest.mark.parametrize("reward", [np.inf, np.nan])
def test_a_reward_that_is_no_number_leaves_a_folder_that_opens(reward):
    """Only blind play meets it."""

    class Trap(Lamps):
        def step(self, action):
            obs, paid, *rest = super().step(action)
            return obs, reward if not paid and self.np_random_seed == 5 else paid, *rest

    with pytest.raises(rb.UsageError, match="not a finite number"):
        play(Watcher(), Trap, out="run")
    assert rb.merge_results(["run"])["mean"].tolist() == [8]


def test_distinct_counts_games_and_not_action_sequences():
    always_first = nn.Linear(2, 2)
    always_first.bias.data[0] = 100
    assert play(always_first, Lamps)["distinct"].item() > 8

    class Deaf(Lamps):
        def step(self, action):
            return super().step(0)

    assert play(nn.Linear(2, 2), lambda: Deaf(choose=lambda game: 0), actions="sampled")["distinct"].item() == 1


def test_a_broken_pipe_in_a_game_is_its_error(cli):
    Path("mine.py").write_text(GAME_FILE.replace("3 * reward", "die()") + "def die():\n    raise BrokenPipeError\n")
    assert "line 10: BrokenPipeError" in cli("evaluate --model mine.py:policy --env mine.py:make", code=1).err


def test_compare_keeps_its_status_in_a_closed_pipe():
    for name in ("catch-dqn", "catch-ppo"):
        rb.evaluate(name, attack="none", episodes=1, workers=1, out=name)
    process = start("compare catch-dqn catch-ppo --fail-on-regression")
    process.stdout.close()
    assert process.wait() == 1
    assert process.stderr.read().startswith("error: Rows regressed")
    assert (
        subprocess.run(f"{sys.executable} -m robustbench_rl models | true", shell=True, capture_output=True).stderr
        == b""
    )


def test_typed_forms(cli):
    cli("evaluate --model catch-dqn --attack fgsm --eps 1,2,3 4, 0.5,5 --episodes 1 --workers 1")
    assert set(episodes_in("results/latest")["eps"]) == {0, 0.5, 1, 2, 3, 4, 5}
    assert rb.load_model("pong-dqn", env="ale_py:ALE/Pong-v5").env.id == "ALE/Pong-v5"


def test_seed_on_procgen_points_to_start_level(caplog):
    policy = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 15))
    play(policy, "procgen:fruitbot", seed=3, episodes=1, max_steps=1)
    assert "Use --start-level" in caplog.text


def test_a_network_with_eighteen_actions_gets_the_whole_joystick():
    torch.save(dueling_state(18)[0], "pong.pt")
    full, usual = make_env(rb.load_model("pong.pt", env="Pong").env), make_env(EnvSpec(id="PongNoFrameskip-v4"))
    for env, right in ((full, 3), (usual, 2)):
        env.reset(0)
        assert env.action_name(right) == "right"
    assert full.actions == 18


@pytest.mark.parametrize(("game", "first", "end", "height"), [("SpaceInvaders", 8, 196, 94), ("Pong", 34, 194, 80)])
def test_radial_v1_crops_each_game_its_own_way(game, first, end, height):
    env = make_env(EnvSpec(id=f"{game}NoFrameskip-v4", preprocessing="v1"))
    screen = np.random.default_rng(0).integers(256, size=(210, 160, 3), dtype=np.uint8)
    expected = torch.tensor(screen[first:end].mean(2) / 255)[None, None]
    for size in ((height, 80), (80, 80)):
        expected = nn.functional.interpolate(expected, size, mode="bilinear")
    np.testing.assert_allclose(env._pipeline.frame(screen, env._rom), expected[0, 0], atol=1e-4)
