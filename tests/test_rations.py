"""Under a limit of steps or length, `standard` against the best that brute force finds."""

from functools import cache, partial
from itertools import product

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import robustbench_rl as rb
from robustbench_rl.envs.catch import Catch
from robustbench_rl.spaces.observations import to_tensor

STEPS = 12


def draws(seed):
    """What each step pays, and how far its observation lies from the policy's boundary."""
    rng = np.random.default_rng(seed)
    return rng.integers(1, 30, STEPS).astype(float), rng.uniform(0.02, 0.2, STEPS)


class Quiz(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (3,)), gymnasium.spaces.Discrete(2)

    def __init__(self, box=False):
        self.action_space = gymnasium.spaces.Box(-9, 9, (1,)) if box else self.action_space
        self.box = box

    def reset(self, *, seed=None, options=None):
        (self.prizes, self.distances), self.time = draws(seed), 0
        return self.observe(), {}

    def observe(self):
        distance = self.distances[min(self.time, STEPS - 1)]
        return np.float32([0.5 - 0.6 * distance, 0.5 - 0.8 * distance, self.time / STEPS])

    def step(self, action):
        reward = self.prizes[self.time] * (-float(action[0]) if self.box else action == 0)
        self.time += 1
        return self.observe(), reward, self.time == STEPS, False, {}


def linear(outputs):
    layer = nn.Linear(3, outputs)
    layer.weight.data, layer.bias.data = (
        torch.tensor([[0, 0, 0], [3.0, 4, 0]])[-outputs:],
        torch.tensor([0, -3.5])[-outputs:],
    )
    return layer


def lowest_returns(policy, env, seeds, **settings):
    rows = rb.evaluate(policy, env=env, episodes=seeds, per_episode=True, workers=1, **settings)
    return rows.groupby("seed")["return"].min().tolist()


STRIKES = np.array(list(product((0, 1), repeat=STEPS)))


def within_share(share):
    return (STRIKES.cumsum(1) <= share * np.arange(1, STEPS + 1) + 1e-9).all(1)


@pytest.mark.parametrize(
    ("settings", "is_allowed"),
    [
        ({"eps": 25, "step_share": 0.25}, lambda far: within_share(0.25) & (STRIKES @ (far / 1.4 > 25 / 255) == 0)),
        ({"threat": "l2-episode", "eps": 60}, lambda far: STRIKES @ far**2 <= (60 / 255) ** 2),
        ({"threat": "action", "eps": 0.3}, lambda far: within_share(0.3)),
    ],
)
def test_standard_takes_the_most_that_the_limit_allows(settings, is_allowed):
    best = [((1 - STRIKES) @ prizes)[is_allowed(far)].min() for prizes, far in map(draws, range(6))]
    assert lowest_returns(linear(2), Quiz, 6, inputs="unit", **settings) == best


def test_with_box_actions_the_length_goes_where_it_pays_most():
    """The loss is linear in each change, so the best changes are in proportion to the prizes."""
    clean = np.array([5 * prizes @ far for prizes, far in map(draws, range(4))])
    most = np.array([5 * np.linalg.norm(prizes) * 40 / 255 for prizes, _ in map(draws, range(4))])
    found = lowest_returns(linear(1), partial(Quiz, box=True), 4, inputs="unit", threat="l2-episode", eps=40)
    assert ((clean - found) / most).min() > 0.9
    assert ((clean - found) / most).max() < 1.0001


def test_replaced_actions_on_catch_lose_every_ball_that_can_be_lost():
    policy, game, share = rb.load_model("catch-dqn").policy, Catch(None), 0.3

    @cache
    def least(state, touched):
        game.restore(state)
        own, found = int(policy.scores(to_tensor(game._draw()[None]), None).argmax()), []
        for action in range(3) if touched + 1 <= share * (state[0] + 1) else [own]:
            game.restore(state)
            step = game.step(action)
            found.append(step.reward if step.terminated else least(game.snapshot(), touched + (action != own)))
        return min(found)

    def from_start(seed):
        game.reset(seed)
        return least(game.snapshot(), 0)

    for share in (0.1, 0.2):
        least.cache_clear()
        assert lowest_returns("catch-dqn", None, 16, threat="action", eps=share) == list(map(from_start, range(16)))


def test_pgd_alone_waits_for_the_steps_that_matter():
    class Rare(Quiz):
        """The agent's scores tell what is at stake, and that is large at few steps."""

        def reset(self, *, seed=None, options=None):
            self.stakes, self.time = np.where(np.random.default_rng(seed).random(201) < 0.08, 0.1, 0.005), 0
            return self.observe(), {}

        def observe(self):
            return np.float32([0.5 - self.stakes[self.time]] * 2 + [0])

        def step(self, action):
            self.time += 1
            return self.observe(), -100 * self.stakes[self.time - 1] * action, self.time == 200, False, {}

    class AtOnce(rb.Attack):
        def perturb(self, victim, obs, eps, rng):
            return obs + eps

    table = rb.evaluate(linear(2), env=Rare, inputs="unit", attack=["pgd", AtOnce()], eps=40, step_share=0.1, workers=1)
    means = table.set_index("attack")["mean"]
    assert means["pgd"] < 2 * means["AtOnce"] < 0
