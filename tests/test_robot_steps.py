"""Robots that are stepped together play as Gymnasium's own step has them play, bit for bit."""

import gymnasium
import numpy as np
import pytest

import robustbench_rl as rb
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.gym_sources import find_source
from robustbench_rl.envs.registry import make_env

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")


def assert_plays_as(make, source):
    spec = EnvSpec(id="Robot", source=source, inputs="raw", eps_unit="raw")
    ours, theirs, rng, ends = (
        [make_env(spec) for _ in range(3)],
        [make() for _ in range(3)],
        np.random.default_rng(0),
        0,
    )
    for step in range(150):
        for seed, (env, game) in enumerate(zip(ours, theirs, strict=True)):
            if step == 0 or game.ended:
                assert np.array_equal(env.reset(seed + step), game.reset(seed=seed + step)[0].astype("f4"))
        actions = rng.uniform(-1, 1, (3, ours[0].actions)).astype("f4")
        steps = ours[0].step_all(ours, list(map(tuple, actions.tolist())))
        for found, game, action in zip(steps, theirs, actions, strict=True):
            obs, *rest, _ = game.step(action)
            assert (found.obs.tolist(), *found[1:4]) == (obs.astype("f4").tolist(), *rest)
            game.ended = rest[1] or rest[2]
            ends += game.ended
    assert ends


@pytest.mark.parametrize("version", [3, 4, 5])
@pytest.mark.parametrize("robot", ["Hopper", "Walker2d", "HalfCheetah", "Ant"])
def test_each_robot_is_stepped_by_our_rules_and_plays_the_same(robot, version):
    def make():
        return gymnasium.make(f"{robot}-v{version}", max_episode_steps=90)

    rb.register_games()
    assert find_source(f"{robot}-v{version}").has_known_rules
    source = find_source("Robot", make)
    assert source.has_known_rules
    assert_plays_as(make, source)


def test_a_robots_settings_count():
    def make():
        settings = {"ctrl_cost_weight": 0.3, "healthy_z_range": (1.2, 2), "forward_reward_weight": 2, "frame_skip": 2}
        return gymnasium.make("Hopper-v5", exclude_current_positions_from_observation=False, **settings)

    assert_plays_as(make, find_source("Robot", make))


def test_a_robot_that_its_user_has_changed_keeps_its_own_step():
    def wrapped():
        return gymnasium.wrappers.ClipAction(gymnasium.make("Hopper-v5"))

    def patched():
        game = gymnasium.make("Hopper-v5")
        game.unwrapped.control_cost = lambda action: 0.0 if game.unwrapped.data.time < 5 else 1.0
        return game

    for make in (wrapped, patched):
        assert not find_source("Robot", make).has_known_rules
