import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import robustbench_rl as rb
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import make_env
from robustbench_rl.play.training_games import VectorEnv
from robustbench_rl.specs.training import Settings

FORWARD, BACK, LEFT, RIGHT, STEP_LEFT, STEP_RIGHT = range(6)
SPEC = EnvSpec(id="PushBlock")


@pytest.mark.parametrize("extra_inputs", [False, True])
def test_it_is_a_gymnasium_environment(extra_inputs):
    env = rb.PushBlockEnv(extra_inputs=extra_inputs)
    check_env(env, skip_render_check=True)
    assert (env.observation_space.shape, env.action_space.n) == ((64, 64, 5 if extra_inputs else 3), 6)


def test_only_the_block_in_the_goal_is_rewarded():
    env = make_env(EnvSpec(id="PushBlock:extras"))
    env.restore((-1.5j, 0j, 0))
    steps = [env.step(FORWARD) for _ in range(6)]
    assert [(step.reward, step.terminated) for step in steps] == [(0, False)] * 5 + [(1, True)]
    assert steps[-1].obs[3:, 0, 0].tolist() == [255, round(255 * 0.15)]
    env.restore((3 + 2j, -3 + 0j, 0))
    assert not any(env.step(FORWARD).reward for _ in range(10))  # the agent alone


def test_the_picture_turns_with_the_agent():
    env = make_env(SPEC)
    env.restore((0j, 3 + 0j, 2))
    block = np.argwhere(env.step(RIGHT).obs[0] == 255).mean(0)  # now facing +x
    assert block.tolist() == pytest.approx([31.5 - 3 * 32 / 7, 31.5], abs=0.3)


@given(seed=st.integers(0, 1000), actions=st.lists(st.integers(0, 5), max_size=20))
def test_nothing_overlaps_or_leaves_the_arena(seed, actions):
    env = make_env(SPEC)
    env.reset(seed)
    for action in np.repeat(actions, 4):
        env.step(action)
        agent, block, _ = env.snapshot()
        assert abs(agent - block) > 1.5 - 1e-9
        assert max(abs(agent.real) + 0.5, abs(agent.imag) + 0.5, abs(block.real) + 1, abs(block.imag) + 1) < 5 + 1e-9


@given(seed=st.integers(0, 1000), actions=st.lists(st.integers(0, 5), min_size=1, max_size=12))
def test_shaping_sums_to_zero_round_any_loop(seed, actions):
    loop = [*actions, *(action ^ 1 for action in reversed(actions))]  # each action's opposite is its neighbour
    games, env = VectorEnv(SPEC, 1, Settings(shaping=2, gamma=1), np.random.default_rng(0)), rb.PushBlockEnv(shaping=2)
    start, _ = env.reset(seed=seed)
    games.reset(0, seed)
    steps = [env.step(action) for action in loop]
    assert [games.step_one(0, action).reward for action in loop] == pytest.approx([step[1] for step in steps])
    if (steps[-1][0] == start).all():  # no wall or block was in the way
        assert sum(step[1] for step in steps) == pytest.approx(0, abs=1e-9)
        assert any(step[1] for step in steps) == bool(set(actions) - {LEFT, RIGHT})


def test_learning_curves_hold_the_true_return():
    games = VectorEnv(SPEC, 1, Settings(shaping=1, max_steps=3), np.random.default_rng(0))
    assert any(games.step(np.array([BACK])).reward for _ in range(3))
    games.step(np.array([BACK]))
    games.step(np.array([BACK]))
    assert list(games.recent_returns) == [0]


def test_a_shaped_agent_is_scored_by_the_share_that_it_solves(cli):
    assert rb.load_model("pushblock-world-model").history[-1].settings["shaping"] > 0
    rows = rb.evaluate("pushblock-world-model", attack="none", workers=1, per_episode=True, out="results/latest")
    assert (rows["return"] == ~rows["truncated"]).all()
    assert "share of episodes solved" in cli("evaluate --model pushblock-world-model --attack none").out
    assert "no potential" in cli("train --agent ppo --env Catch --shaping 1 --out run", code=2).err
