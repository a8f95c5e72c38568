"""How strong attacks, bounds and the search for the breaking eps are under each norm, beside closed forms and peers."""

import foolbox
import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import robustbench_rl as rb
from robustbench_rl.attacks.registry import resolve_attacks
from robustbench_rl.envs.random_play import random_frames
from robustbench_rl.evaluation.breaking import next_eps
from robustbench_rl.evaluation.under_attack import under_attack
from robustbench_rl.play.jobs import Job
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.threats.ledger import TimeStep
from robustbench_rl.threats.registry import resolve_threat

CPU = torch.device("cpu")
POINT, WEIGHTS = np.array([0.5, 0.98, 0.3, 0.0, 0.6, 0.5]), np.array([4.0, 3, -2, -5, 1, 0.5])


class OneChoice(gymnasium.Env):
    """Action 0 wins."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (6,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return POINT.astype(np.float32), {}

    def step(self, action):
        return POINT.astype(np.float32), float(action == 0), True, False, {}


def leading_by(lead):
    layer = nn.Linear(6, 2)
    layer.weight.data = torch.tensor(np.stack([0 * WEIGHTS, WEIGHTS]), dtype=torch.float32)
    layer.bias.data = torch.tensor([WEIGHTS @ POINT + lead, 0], dtype=torch.float32)
    return layer


def best_change(scale):
    """The optimum within a Euclidean ball and the valid range is the weights, scaled and then clipped."""
    return np.clip(POINT + scale * WEIGHTS, 0, 1) - POINT


def standard(policy, env, **settings):
    table = rb.evaluate(policy, env=env, inputs="unit", workers=1, **{"episodes": 2} | settings)
    return table[table["attack"] == "standard"]["mean"].tolist()


@pytest.mark.parametrize("threat", ["l2", "l2-episode"])
def test_standard_succeeds_just_over_the_euclidean_distance_to_a_linear_boundary(threat):
    change = best_change(0.03)  # one entry is at its limit already, and another reaches it
    eps = 255 * np.linalg.norm(change)
    assert standard(leading_by(WEIGHTS @ change), OneChoice, threat=threat, eps=[0.99 * eps, 1.01 * eps]) == [1, 0]


def test_standard_needs_as_many_entries_as_a_closed_form_gives():
    gains = np.sort(WEIGHTS * best_change(1e6))[::-1]  # the largest weight is of no use, at its limit
    assert standard(leading_by(0.99 * gains[:3].sum()), OneChoice, threat="l0", eps=[2, 3]) == [1, 0]
    assert standard(leading_by(1.01 * gains[:3].sum()), OneChoice, threat="l0", eps=[3, 4]) == [1, 0]


def test_certificates_under_l2_are_exact_on_a_linear_policy():
    eps = 20
    policy = nn.Sequential(nn.Flatten(), leading_by(np.linalg.norm(WEIGHTS) * eps / 255))

    class Traced(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = policy[1]

        def forward(self, obs):
            return self.layer((2 * obs.flatten(1) - 1) * 0.5 + 0.5)

    for module in (policy, Traced()):
        played = {"env": OneChoice, "inputs": "unit", "threat": "l2", "episodes": 1, "workers": 1}
        table = rb.certify(module, figure="certification-rate", eps=[0.99 * eps, 1.5 * eps], **played)
        assert table["certified_rate"].dropna().tolist() == [1, 0]


def test_bounds_under_l2_hold_against_its_attacks_and_beat_those_of_the_enclosing_cube():
    played = {"model": "catch-dqn-bcl", "eps": [6], "episodes": 12, "workers": 1}
    rb.evaluate(threat="l2", attack=["pgd", "apgd-t"], skip_certified=False, out="run", **played)
    round_ball = rb.certify(threat="l2", out="run", **played)["certified_rate"].max()  # a contradiction would raise
    assert round_ball > 0.2 + rb.certify(figure="certification-rate", **played)["certified_rate"].max()


def test_pgd_under_l2_turns_as_many_frames_as_foolbox():
    model, eps = rb.load_model("pong-dqn"), 6
    obs, threat = to_tensor(random_frames(model.env, 48)), resolve_threat("l2")
    method = under_attack("pgd", resolve_attacks(["pgd"])[0].attack, threat=threat.threat)
    actor = method.actor(Job(model, method, (eps,), (0,), 1, CPU))
    with torch.no_grad():
        decisions, _ = actor.decide(obs, None, [TimeStep(row, 0, eps) for row in range(len(obs))])
    network = foolbox.PyTorchModel(model.policy.module.eval(), (0, 1), device="cpu")
    theirs = foolbox.attacks.L2PGD(rel_stepsize=0.1, steps=30, random_start=False)
    turned = int(theirs(network, obs, network(obs).argmax(1), epsilons=eps / 255)[2].sum())
    assert 5 < turned <= sum(decision.flipped for decision in decisions) < len(obs)


@pytest.mark.parametrize(("threat", "expected"), [("linf", 255 * 0.3 * 4.5 / 7.5), ("l0", 1)])
def test_eps_auto_finds_where_a_linear_policy_breaks(threat, expected):
    class Hard(OneChoice):
        """Only an agent that looks at the sign of the last entry wins."""

        def reset(self, *, seed=None, options=None):
            self.right = seed % 2
            return np.float32([0.5] * 3 + [0.2 + 0.6 * self.right]), {}

        def step(self, action):
            return np.zeros(4, np.float32), float(action == self.right), True, False, {}

        observation_space = gymnasium.spaces.Box(0, 1, (4,))

    weights = torch.tensor([1.0, 1, 1, 4.5])
    policy = nn.Linear(4, 2, bias=True)
    policy.weight.data, policy.bias.data = torch.stack([0 * weights, weights]), torch.tensor([weights.sum() / 2, 0])
    table = rb.evaluate(policy, env=Hard, inputs="unit", threat=threat, attack="pgd", eps="auto", out="run", workers=1)
    (found,) = table["breaking_eps"].dropna().unique()
    assert expected <= found <= 1.05 * expected
    assert rb.merge_results("run")["breaking_eps"].max() == found


def test_a_coarse_grid_gives_no_breaking_eps():
    assert rb.evaluate("catch-dqn", attack="pgd", eps=[1, 100], workers=1)["breaking_eps"].isna().all()


@given(st.floats(0.01, 300), st.booleans())
def test_the_search_for_the_breaking_eps_ends_close_to_it(true, whole):
    seen, eps = {}, 10.0
    while eps:
        seen[eps] = eps >= true
        eps = next_eps(seen, 10, 255, whole)
    found = min((eps for eps in seen if seen[eps]), default=None)
    assert len(seen) < 14
    assert max(seen) == 255 if true > 255 else found <= max(1.05 * true, np.ceil(true) * whole)
