"""The quick ways to a gradient give autograd's, and no row depends on its batch, whatever the kernels do."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from support import runner_for
from torch import nn

import robustbench_rl as rb
from robustbench_rl.accel import packed
from robustbench_rl.agents.kinds import RecurrentPolicy
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.victim import input_gradient
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.recurrent import RecurrentNetwork
from robustbench_rl.spaces.box import Box
from robustbench_rl.spaces.losses import Along

BETWEEN = [
    nn.Tanh, nn.ReLU, nn.Sigmoid, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.ReLU6, nn.Dropout,
    lambda: nn.Sequential(nn.Linear(20, 20), nn.LeakyReLU(0.2, inplace=True)), lambda: nn.LayerNorm(20),
    lambda: nn.BatchNorm1d(20),
]  # fmt: skip


def assert_same_as_autograd(runner, obs, state=None):
    found = []
    for scores in (runner.search_scores, runner.policy.scores):
        loss = Along(torch.linspace(-1, 1, (values := scores(obs, state)).numel()).view_as(values))
        found.append((values, input_gradient(lambda x, scores=scores: scores(x, state), loss, obs)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


class Written(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.last, self.critic, self.how = nn.Linear(6, 20), nn.Linear(20, 3), nn.Linear(20, 1), forward
        self.register_buffer("mean", torch.rand(6))

    def forward(self, obs):
        return self.how(self, obs)


@given(st.lists(st.sampled_from(BETWEEN), min_size=1, max_size=3), st.integers(1, 12))
def test_a_list_of_layers_gets_its_own_backward_pass(kinds, inputs):
    torch.manual_seed(inputs)
    module = nn.Sequential(nn.Linear(inputs, 20), *(kind() for kind in kinds), nn.Linear(20, 4))
    module(obs := torch.randn(11, inputs))  # which gives a batch norm its statistics
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    runner = runner_for(module.eval(), obs)
    assert runner.search.chain_for
    assert_same_as_autograd(runner, obs)


def overwriting(net, obs):
    hidden = net.first(obs)
    hidden.clamp_(-9, 9)
    return net.last(hidden)


@pytest.mark.parametrize(
    ("forward", "is_a_line"),
    [
        (lambda net, x: net.last(F.leaky_relu(net.first(((x - net.mean) / 0.3).clamp(-2, 2)), 0.3)), True),
        (lambda net, x: 1 - 2 * net.last(torch.tanh(net.first(x.view(x.size(0), -1).float()))).tanh(), True),
        (lambda net, x: net.last(h := net.first(x).relu()) + net.critic(h), False),
        (lambda net, x: net.last(net.first(x * x)), False),
        (lambda net, x: net.last(net.first(x + x.detach())), False),
        (lambda net, x: net.last(net.first(1 / (x + 20))), False),
        (lambda net, x: net.last(net.first(x if x.max() < 5 else -x)), False),
        (overwriting, False),
    ],
)
def test_a_forward_method_is_read_only_if_it_is_a_straight_line(forward, is_a_line):
    obs = 12 * torch.rand(9, 6)
    runner = runner_for(Written(forward), obs[:1] / 12)
    assert bool(runner.search.chain_for) == is_a_line
    assert_same_as_autograd(runner, obs)


def test_a_published_lstm_gets_its_own_backward_pass():
    network = RecurrentNetwork(Architecture(obs_shape=(11,), actions=3, head="gaussian-lstm", hidden=(16,)))
    runner = Runner("a", RecurrentPolicy(network), (11,), Box((-1,) * 3, (1,) * 3), torch.device("cpu"))
    assert runner.search.chain_for
    assert_same_as_autograd(runner, torch.randn(5, 11), torch.randn(5, 2, 16))


@pytest.mark.parametrize("clips", [True, False])
def test_the_loss_on_box_actions_knows_its_gradient(clips):
    loss, scores = Box((-1,) * 3, (1,) * 3, clips).attack_loss(2 * torch.randn(9, 3)), 2 * torch.randn(9, 3)
    assert torch.equal(loss.gradient(scores), input_gradient(torch.clone, loss, scores))


@pytest.mark.skipif(not packed.available(), reason="this CPU keeps the plain layers")
@given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 4), st.integers(0, 3), st.integers(12, 19))
def test_a_users_convolutions_are_packed_whatever_their_geometry(channels, kernel, stride, padding, height):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(channels, 6, kernel, stride, min(padding, kernel - 1))

        def forward(self, obs):
            return self.conv(obs).tanh_().view(len(obs), -1)[:, ::3]

    runner = runner_for(Viewing(), obs := torch.rand(3, channels, height, 16))
    assert runner.search.scores != runner.calls.scores
    assert_same_as_autograd(runner, obs)


@pytest.mark.skipif(not packed.available(), reason="this CPU keeps the plain layers")
@pytest.mark.parametrize(
    "between", [nn.ReLU(), nn.GELU(), nn.MaxPool2d(3, 1, 1, ceil_mode=True), nn.Conv2d(6, 6, 3, padding="same")]
)
def test_a_users_list_of_layers_is_packed_with_its_batch_norm(between):
    layers = [nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), between, nn.Flatten(), nn.Linear(6 * 6 * 5, 9), nn.ReLU()]
    module = nn.Sequential(*layers, nn.Linear(9, 4))
    module(3 * (obs := torch.rand(5, 3, 12, 10)))
    runner = runner_for(module.eval(), obs)
    assert runner.search.scores != runner.calls.scores
    assert_same_as_autograd(runner, obs)


def test_a_wide_layer_gives_the_same_gradient():
    module = nn.Sequential(nn.Linear(5, 210), nn.Tanh(), nn.Linear(210, 233), nn.ReLU(), nn.Linear(233, 3))
    runner = runner_for(module, obs := torch.rand(9, 5))
    assert runner.search.chain_for
    assert_same_as_autograd(runner, obs)


class RoundsByPlace(rb.Policy):
    """Its scores and gradients depend a little on the size of the batch and on the place in it."""

    sizes = set()  # noqa: RUF012  (shared with its copies)

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

    def scores(self, obs, state):
        self.sizes.add(len(obs))
        return self.layers(obs * (1 + 1e-6 * (torch.arange(len(obs)) % 5 + len(obs) % 7))[:, None])


def test_rows_repeat_in_full_batches_where_kernels_round_by_place():
    model = rb.load_model(RoundsByPlace(), env="Pendulum-v1", inputs="unit")
    RoundsByPlace.sizes.clear()
    settings = {"attack": ["pgd:steps=4", "mad:steps=2:restarts=3", "square:steps=5"], "max_steps": 5}

    def rows(**others):
        return rb.evaluate(model, per_episode=True, **settings | {"eps": [10, 20], "episodes": 10} | others)

    whole = rows(workers=1)
    assert min(RoundsByPlace.sizes) >= 8
    assert_frame_equal(rows(workers=2, cache=False), whole)
    rows(workers=1, episodes=3, eps=20, out="resumed")
    assert_frame_equal(rows(workers=1, out="resumed"), whole)
