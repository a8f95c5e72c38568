import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import box, frames_of, perturb, runner_for
from torch import nn

import robustbench_rl as rb
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.bounds.interval import Interval, gap_bounds, score_bounds
from robustbench_rl.bounds.lirpa import LirpaBounds
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import Network
from robustbench_rl.threats.linf import Linf

SHAPES = {
    "dueling": {"head": "dueling", "convs": ((4, 4, 2), (4, 2, 1)), "hidden": (8,), "inputs": "centred"},
    "plain": {"head": "plain", "convs": ((4, 4, 2),), "hidden": (8,)},
    "impala": {"head": "actor-critic", "impala": (3,), "hidden": (8,)},
    "mlp": {"head": "dueling", "hidden": (8, 8), "inputs": "centred"},
    "gated": {"head": "plain", "hidden": (8,), "inputs": "gated"},
}


def network(kind):
    built = Network(Architecture(obs_shape=(2, 8, 8), actions=4, **SHAPES[kind]))
    if built.architecture.inputs == "centred":
        built.trunk[0].fit(torch.rand(20, 2, 8, 8), torch.rand(2, 8, 8))
    elif built.architecture.inputs == "gated":
        built.trunk[0].background.uniform_()
        built.trunk[0].width.fill_(0.2)
    return built


def gaps_of(scores):
    return scores[..., :, None] - scores[..., None, :]


@given(kind=st.sampled_from(list(SHAPES)), eps=st.floats(0, 0.3), seed=st.integers(0, 1000))
def test_no_point_in_the_box_leaves_the_bounds(kind, eps, seed):
    torch.manual_seed(seed)
    net, obs = network(kind), torch.rand(1, 2, 8, 8)
    region = box(obs, eps)
    weights = torch.cat([torch.rand(50, 2, 8, 8), torch.rand(50, 2, 8, 8).round()])
    attacked = perturb("pgd", runner_for(net, obs), obs, eps * 255)
    points = torch.cat([torch.lerp(*region, weights), attacked])
    layers = net.decision_layers()
    for bounds, values in (
        (score_bounds(layers, region), layers(points)),
        (gap_bounds(layers, region), gaps_of(net(points))),
    ):
        assert (bounds.lower - 1e-5 <= values).all()
        assert (values <= bounds.upper + 1e-5).all()


def test_one_linear_layer_is_bounded_exactly():
    layer, region = nn.Linear(5, 3), box(torch.tensor([[0.0, 0.05, 0.5, 0.95, 1.0]]), 0.1)
    corners = torch.lerp(*region, torch.tensor(list(itertools.product([0.0, 1.0], repeat=5))))
    gaps = gaps_of(layer(corners))
    torch.testing.assert_close(
        tuple(gap_bounds([layer], region)), (gaps.amin(0, keepdim=True), gaps.amax(0, keepdim=True))
    )


@pytest.mark.parametrize("kind", SHAPES)
def test_margins_are_tighter_than_subtracted_bounds_and_differentiable(kind):
    layers, region = network(kind).decision_layers(), box(torch.rand(3, 2, 8, 8), 0.02)
    scores, gaps = score_bounds(layers, region), gap_bounds(layers, region)
    subtracted = scores.upper[:, :, None] - scores.lower[:, None, :]
    assert (gaps.upper <= subtracted + 1e-5).all()
    assert (subtracted - gaps.upper)[:, ~torch.eye(4).bool()].max() > 1e-3
    gaps.upper[:, 0, 1].sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layers.parameters())


@pytest.mark.parametrize("kind", SHAPES)
def test_interval_bounds_match_auto_lirpa(kind):
    layers, obs = network(kind).decision_layers(), torch.rand(3, 2, 8, 8)
    theirs = LirpaBounds(layers, obs[:1], "IBP").gaps(box(obs, 0.03))
    torch.testing.assert_close(gap_bounds(layers, box(obs, 0.03)), theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["CROWN-IBP", "CROWN"])
def test_crown_is_sound_and_tighter_on_a_trained_agent(method):
    model = rb.load_model("catch-dqn")
    layers, obs = model.policy.module.decision_layers(), frames_of(model, 3, every=4)
    region = box(obs, 2 / 255)
    with torch.no_grad():
        crown = LirpaBounds(layers, obs[:1], method).gaps(region)
    attacked = perturb("pgd", runner_for(model.policy, obs), obs, 2)
    assert (crown.lower <= gaps_of(layers(attacked)) + 1e-5).all()
    assert crown.lower.sum() > gap_bounds(layers, region).lower.sum()


def test_crown_says_that_it_cannot_bound_impala():
    with pytest.raises(UnsupportedError, match="--bounds interval"):
        LirpaBounds(network("impala").decision_layers(), torch.rand(1, 2, 8, 8), "CROWN")


class Doubled(nn.Linear):
    def forward(self, obs):
        return 2 * super().forward(obs)


@pytest.mark.parametrize(("layer", "name"), [(nn.GELU(), "GELU"), (Doubled(2, 2), "Doubled")])
def test_an_unsupported_layer_is_named(layer, name):
    with pytest.raises(UnsupportedError, match=name):
        gap_bounds([nn.Linear(2, 2), layer], Interval.around(torch.rand(1, 2), 0.1))


def test_a_hook_that_may_change_the_scores_is_refused():
    policy = nn.Sequential(nn.Linear(2, 2))
    policy.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(UnsupportedError, match="hooks"):
        Certifier(runner_for(policy, torch.rand(1, 2)))


@pytest.mark.parametrize(("name", "eps"), [("catch-dqn", 0.2), ("pong-dqn-bcl", 12.02), ("pong-dqn-certified", 25.01)])
def test_no_attack_reaches_an_action_that_bounds_rule_out(name, eps):
    model = rb.load_model(name)
    obs = frames_of(model, 48, every=5)
    runner = runner_for(model.policy, obs)
    possible = Certifier(runner).possible(Linf().ball(obs, eps / 255), runner.scores(obs, None))
    assert (possible.sum(1) == 1).any()
    assert (possible.sum(1) > 1).any()
    for attack in ("pgd", "fgsm", "ri-fgsm-multi-t:restarts=10"):
        reached = runner.scores(perturb(attack, runner, obs, eps), None).argmax(1, keepdim=True)
        assert possible.gather(1, reached).all()
