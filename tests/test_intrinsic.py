import numpy as np
import pytest
import torch
from support import CPU

import robustbench_rl as rb
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.specs.learners import PPOSettings, RNDSettings
from robustbench_rl.training.algorithms.intrinsic import Curiosity
from robustbench_rl.training.algorithms.ppo import PPO
from robustbench_rl.training.algorithms.rnd import RND
from robustbench_rl.training.fresh import fresh_network
from robustbench_rl.training.learner import Setup


@pytest.mark.parametrize(
    ("shape", "chosen"),
    [
        ((1, 36, 36), {}),
        ((3, 12, 12), {"rnd_encoder": "pathak", "rnd_init": "default"}),
        ((20,), {"rnd_obs_scaling": "none"}),
    ],
)
def test_the_reward_falls_on_seen_states_and_not_on_new_ones(shape, chosen):
    rnd, (seen, new) = RND(shape, RNDSettings(**chosen)), torch.rand(2, 4, *shape)
    before = rnd.compute(None, None, seen).mean()
    for _ in range(100):
        rnd.update(None, None, seen)
    after = rnd.compute(None, None, seen).mean()
    assert after < before / 10
    assert after < rnd.compute(None, None, new).mean() / 5


def test_running_statistics_are_those_of_all_observations():
    rnd, obs = RND((3,), RNDSettings()), torch.rand(30, 3)
    for part in obs.split([4, 20, 6]):
        rnd.update(None, None, part)
    torch.testing.assert_close(
        rnd.observations.mean_and_variance(), (obs.double().mean(0), obs.double().var(0, correction=0))
    )


class FirstValue(rb.IntrinsicReward):
    def compute(self, obs, action, next_obs):
        return next_obs[:, 0]


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({"intrinsic_scaling": "none"}, [1, 5]),
        ({"intrinsic_scaling": "minmax"}, [0, 1]),
        ({"intrinsic_scaling": "rms"}, [1 / 2, 5 / 2]),
        ({"intrinsic_scaling": "rms", "intrinsic_gamma": 1}, [1 / 2.5, 5 / 2.5]),  # of the sums 1 and 6
    ],
)
def test_scaling_and_decay(chosen, expected):
    curiosity = Curiosity(FirstValue(), PPOSettings(envs=1, intrinsic_weight=8, intrinsic_decay=0.5, **chosen), CPU)
    obs = np.float32([[1], [5]])
    rewards = curiosity.rewards(obs, torch.zeros(2, 1).long(), obs, 3, np.random.default_rng(0))
    assert rewards.flatten().tolist() == pytest.approx(expected, rel=1e-3)


def test_the_plug_in_sees_each_step_with_the_frame_that_it_led_to():
    class Rows(rb.IntrinsicReward):
        def compute(self, obs, action, next_obs):
            before, after = (frames[:, 0, :-2].amax(2).argmax(1) // 2 for frames in (obs, next_obs))
            seen.extend(zip(before.tolist(), after.tolist(), next_obs[:, 0, :-2].amax((1, 2)).tolist(), strict=True))
            return torch.zeros(len(obs))

    class Curious(PPO):
        def intrinsic_reward(self):
            return Rows()

    seen, env, settings = [], EnvSpec(id="Catch"), PPOSettings(network="tiny", envs=2, rollout_steps=13)
    Curious(fresh_network(env, settings), settings, Setup(env, CPU)).advance()
    assert [before for before, _, _ in seen[::2]] == [*range(11), 0, 1]
    # At the end the ball is level with the paddle, not at the top of the next episode.
    assert all(after == before + 1 if before < 10 else brightest < 0.5 for before, after, brightest in seen)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--agent ppo --intrinsic rnd", "--agent rnd-ppo"),
        ("--agent ppo --intrinsic torch.nn:ReLU", "IntrinsicReward"),
        ("--agent ppo --rnd-lr 0.1", "setting of rnd-ppo"),
        ("--agent rnd-ppo --rnd-encoder mnih", "too small"),
    ],
)
def test_mistakes_are_named_and_leave_the_folder_usable(cli, flags, cause):
    assert cause in cli(f"train {flags} --env Catch --steps 64 --out run", code=2).err
    cli("train --agent ppo --env Catch --steps 64 --out run")
