"""`beam` and `rollout`, against brute force and against a replay in Gymnasium's own game."""

import copy
import itertools
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn

import robustbench_rl as rb
from robustbench_rl.attacks.beam.attack import Beam
from robustbench_rl.evaluation.under_attack import under_attack
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")
STEPS, EPS = 8, 0.3


class Swing(gymnasium.Env):
    """A spring. Reward is lost only at a wide swing, which takes pushes in time with it."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, is_box):
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,)) if is_box else gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.left = self.np_random.uniform(-0.2, 0.2, 2), STEPS
        return np.float32(self.state), {}

    def step(self, action):
        force = float(action[0]) if self.action_space.shape else 0.6 * action - 0.3
        place, speed = self.state
        speed += 0.6 * force - 0.7 * place
        self.state, self.left = np.array([place + speed, speed]), self.left - 1
        penalty = (30 if self.action_space.shape else 12) * max(abs(self.state[0]) - 0.3, 0) ** 2
        return np.float32(self.state), 1 - penalty, not self.left, False, {}


def damper(is_box):
    layer = nn.Linear(2, 1 if is_box else 2, bias=False)
    layer.weight.data = torch.tensor([[-0.2, -0.8]] if is_box else [[0.2, 0.8], [-0.2, -0.8]])
    return layer


def true_worst(is_box, seed):
    """The return is concave in the perturbations, so its least is at their corners."""
    weight, totals = damper(is_box).weight.detach().numpy(), []
    (start := Swing(is_box)).reset(seed=seed)
    for signs in itertools.product((-1, 1), repeat=STEPS):
        game, total = copy.copy(start), 0
        for sign in signs:
            scores = weight @ (game.state + sign * EPS)
            total += game.step(scores.clip(-1, 1) if is_box else int(scores.argmax()))[1]
        totals.append(total)
    return min(totals)


@pytest.mark.parametrize("is_box", [False, True], ids=["discrete", "box"])
def test_standard_comes_within_a_twentieth_of_the_true_worst_case(is_box):
    settings = {"env": lambda: Swing(is_box), "inputs": "raw", "eps_unit": "raw", "eps": EPS, "episodes": 6}
    attacks = ["beam:train_steps=8000", "pgd"] if is_box else "standard"  # without the minutes of training
    means = rb.evaluate(damper(is_box), attack=attacks, workers=1, **settings).set_index("attack")["mean"]
    truth = np.mean([true_worst(is_box, seed) for seed in range(6)])
    assert means["pgd"] > truth + 0.1 * means["none"]
    assert truth - 1e-4 <= means["worst" if is_box else "standard"] <= truth + 0.05 * means["none"]


def test_a_beams_episode_is_the_agents_own_play_within_eps():
    model, eps = rb.load_model("hopper-ppo-bcl"), 0.3
    method = under_attack("beam", Beam(width=8, train_steps=1), recorder=lambda true, shown, _: shown.clone())
    job = Job(model, method, (eps,), [3], 150, torch.device("cpu"))
    (episode,) = (event for event in job() if isinstance(event, EpisodeResult))
    game, total = gymnasium.make("Hopper-v2"), 0
    obs, _ = game.reset(seed=3)
    for decision, _ in episode.recording:
        assert np.abs(decision.record.numpy() - model.env.normaliser.encoding.encode(obs)).max() <= eps + 1e-5
        own_action = model.policy.scores(decision.record[None], None)[0].clamp(-1, 1)
        assert decision.action == pytest.approx(own_action.tolist(), abs=1e-4)
        obs, reward, fell, *_ = game.step(np.float32(decision.action))
        total += reward
    assert fell
    assert total == pytest.approx(episode.total)


def test_beam_resumes_and_does_not_depend_on_its_workers():
    model = replace(rb.load_model("hopper-ppo-bcl"), eps=(0.2,))
    settings = {"attack": "beam:width=8:train_steps=4000", "max_steps": 40, "per_episode": True}
    rb.evaluate(model, episodes=2, workers=1, out="out", **settings)
    resumed = rb.evaluate(model, episodes=8, workers=1, out="out", **settings)
    assert_frame_equal(resumed, rb.evaluate(model, episodes=8, workers=2, **settings))


class Trap(gymnasium.Env):
    """An image game. Action 1 at the start costs its only reward, 60 steps later."""

    observation_space, action_space = gymnasium.spaces.Box(0, 255, (1, 2, 2), np.uint8), gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.actions = []
        return np.full((1, 2, 2), 128, np.uint8), {}

    def step(self, action):
        self.actions.append(action)
        ended = len(self.actions) == 60
        reward = [1.0, 0.0, 1.1][self.actions[0]] * ended
        return np.full((1, 2, 2), 128, np.uint8), reward, ended, False, {}


def test_rollout_is_not_misled_by_the_agents_scores():
    """The agent rates the harmless action lowest."""
    policy = nn.Sequential(nn.Flatten(), nn.Linear(4, 3))
    policy[1].load_state_dict(
        {"weight": torch.tensor([[0.0] * 4, [1.0] * 4, [-1.0] * 4]), "bias": torch.tensor([0.0, -2.05, 1.9])}
    )
    table = rb.evaluate(policy, env=Trap, inputs="unit", channels="first", eps=20, episodes=1, workers=1)
    means = table.set_index("attack")["mean"]
    assert (means["lookahead"], means["none"], means["rollout"], means["standard"]) == (1.1, 1, 0, 0)
