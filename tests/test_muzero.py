import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import frames_of

import robustbench_rl as rb
from robustbench_rl.agents.muzero import unrolled_values
from robustbench_rl.agents.tree_search import Nodes, search
from robustbench_rl.networks.muzero import scalar, two_hot
from robustbench_rl.training.algorithms.muzero import value_targets
from robustbench_rl.training.algorithms.replay_buffer import Segment


class Table:
    """A known model with numbered states."""

    def __init__(self, following, reward, prior, value):
        self.following, self.reward, self.prior, self.value = map(np.array, (following, reward, prior, value))

    def nodes(self, state, reward):
        return Nodes(state, self.prior[state], self.value[state], reward)

    def step(self, state, action):
        return self.nodes(self.following[state, action], self.reward[state, action])

    def search(self, roots, simulations, gamma):
        return search(self.nodes(np.array(roots), np.zeros(len(roots))), self.step, simulations, gamma)


def one_tree(model, start, simulations, gamma):
    """The paper's search, written recursively for one tree."""
    seen = [model.value[start]]

    def node(state):
        return {"state": state, "returns": [[] for _ in model.prior[state]], "children": {}}

    def simulate(at):
        total = sum(map(len, at["returns"])) + 1

        def score(action):
            returns, weight = at["returns"][action], 1.25 + math.log((total + 19653) / 19652)
            worth = (np.mean(returns) - min(seen)) / max(max(seen) - min(seen), 1e-8) if returns else 0
            return worth + model.prior[at["state"], action] * math.sqrt(total) / (1 + len(returns)) * weight

        action = max(range(len(at["returns"])), key=score)
        if action in at["children"]:
            ahead = simulate(at["children"][action])
        else:
            at["children"][action] = node(model.following[at["state"], action])
            ahead = model.value[model.following[at["state"], action]]
        at["returns"][action].append(model.reward[at["state"], action] + gamma * ahead)
        seen.append(np.mean(at["returns"][action]))
        return at["returns"][action][-1]

    root = node(start)
    value = np.mean([simulate(root) for _ in range(simulations)])
    return list(map(len, root["returns"])), value


@given(seed=st.integers(0, 1000), actions=st.integers(2, 4), simulations=st.integers(1, 30))
def test_batched_search_agrees_with_one_tree_at_a_time(seed, actions, simulations):
    rng = np.random.default_rng(seed)
    shape = (6, actions)
    model = Table(
        rng.integers(6, size=shape), rng.normal(size=shape), rng.dirichlet([1] * actions, 6), rng.normal(size=6)
    )
    found = model.search(range(6), simulations, 0.9)
    for start in range(6):
        visits, value = one_tree(model, start, simulations, 0.9)
        assert (found.visits[start].tolist(), found.value[start]) == (visits, pytest.approx(value))


@pytest.mark.parametrize(("gamma", "best"), [(0.95, 1), (0.2, 0)])
def test_search_passes_up_a_small_reward_for_a_large_one_if_it_is_patient(gamma, best):
    # Action 0 pays 1 and ends the game. Action 1 leads through two empty steps to 5.
    model = Table([[3, 1], [2, 2], [3, 3], [3, 3]], [[1, 0], [0, 0], [5, 5], [0, 0]], [[0.5, 0.5]] * 4, [0.0] * 4)
    assert model.search([0], 200, gamma).best().tolist() == [best]


def test_naive_takes_the_best_of_every_sequence():
    model = rb.load_model("catch-muzero", search="naive")
    network, obs = model.policy.module, frames_of(model, 2, every=4)
    totals = []
    for sequence in torch.cartesian_prod(*[torch.arange(3)] * 3):
        state, total = network.represent(obs), 0
        for depth, action in enumerate(sequence):
            state, reward = network.imagine(state, action.expand(2))
            total = total + network.planner.gamma**depth * scalar(reward)
        totals.append(total + network.planner.gamma**3 * scalar(network.predict(state)[1]))
    expected = torch.stack(totals, 1).view(2, 3, 9).amax(2)
    torch.testing.assert_close(unrolled_values(network, network.represent(obs), 3), expected)


def test_values_survive_the_support():
    values = torch.tensor([-120, -7.3, -0.2, 0, 1, 55.5])
    torch.testing.assert_close(scalar(two_hot(values, 21).log()), values)


def test_value_targets_of_a_going_a_terminated_and_a_cut_off_episode():
    acted = np.arange(5) < np.array([[5], [2], [2]])
    extras = (np.float32([10, 20, 30, 40, 50]) * acted)[..., None]
    segment = Segment(
        None, None, np.float32([1, 2, 3, 4, 5]) * acted, extras, acted, np.array([False, True, False]), None
    )
    value, known = value_targets(segment, unroll=2, n_step=2, gamma=0.5)
    assert known.tolist() == [[True] * 3, [True] * 3, [True, True, False]]
    assert value[known].tolist() == [1 + 1 + 7.5, 2 + 1.5 + 10, 3 + 2 + 12.5, 1 + 1, 2, 0, 1 + 10, 20]


def test_each_way_to_act_is_a_model_of_its_own_in_one_folder(cli):
    for flags in ("", "--search naive", "--search direct", "--simulations 3"):
        out = cli(f"evaluate --model catch-muzero --attack fgsm --eps 1 --episodes 2 --workers 1 {flags}").out
    for name in ("muzero ", "muzero:search=naive", "muzero:search=direct", "muzero:simulations=3"):
        assert f"catch-{name}" in out
    assert "--search is for MuZero" in cli("evaluate --model catch-dqn --search direct", code=2).err
    assert "no simulations" in cli("evaluate --model catch-muzero --search direct --simulations 3", code=2).err


@pytest.mark.parametrize(("share", "imitates"), [(1, True), (0, False)])
def test_a_demonstrator_plays_its_share_of_the_games(cli, share, imitates):
    flags = f"--demonstrator catch-dqn --demonstrated-share {share} --steps 800 --learning-starts 400"
    cli(f"train --agent muzero --env Catch {flags} --simulations 2 --train-every 200 --out run")
    assert (pd.read_csv("run/curve.csv")["return"].iloc[-1] > 0.8) == imitates


def test_a_demonstrator_that_does_not_fit_is_refused_before_training(cli):
    for flags, cause in (
        ("Pong --demonstrator pong-sticky", "--frames"),
        ("Catch --demonstrator catch-muzero", "search"),
    ):
        assert cause in cli(f"train --agent muzero --env {flags} --out run", code=2).err
    assert not Path("run/train.json").exists()
