"""Dead hidden units come back, and nothing else changes."""

import pytest
import torch

from robustbench_rl.bounds.interval import Interval, LayerBounds
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import Network
from robustbench_rl.training.revival import Revival

DEAD = [1, 4]


def with_dead_units(head):
    torch.manual_seed(0)
    network = Network(Architecture(obs_shape=(5,), actions=3, head=head, hidden=(8, 6)))
    hidden, reader = [layer for layer in network.decision_layers() if isinstance(layer, torch.nn.Linear)][-2:]
    hidden.bias.data.fill_(1)[DEAD] = -100
    return network, hidden, reader


def update(network, optimiser, obs):
    optimiser.zero_grad()
    (network(obs) - obs[:, :3]).square().mean().backward()
    optimiser.step()


@pytest.mark.parametrize("head", ["plain", "dueling", "quantile"])
def test_a_dead_unit_comes_back_without_changing_a_score_or_a_bound(head):
    (network, hidden, reader), obs = with_dead_units(head), torch.rand(16, 5)
    optimiser = torch.optim.Adam(network.parameters(), 1e-3)
    revival = Revival(network, optimiser, 3, torch.Generator().manual_seed(0))
    bounds, region = LayerBounds(list(network.decision_layers())), Interval.around(obs, 0.01)
    for done in (1, 2, 3):
        update(network, optimiser, obs)
        before, weights = (network(obs), *bounds.gaps(region)), hidden.weight.clone()
        revival.after_update()
        torch.testing.assert_close((network(obs), *bounds.gaps(region)), before)
        assert (hidden.weight != weights).any(1).nonzero().flatten().tolist() == (DEAD if done == 3 else [])
    assert not reader.weight[:, DEAD].any()
    update(network, optimiser, obs)
    assert reader.weight[:, DEAD].any(0).all()


def test_a_unit_that_was_used_once_in_the_period_is_left_alone():
    (network, hidden, _), obs = with_dead_units("plain"), torch.rand(16, 5)
    optimiser = torch.optim.Adam(network.parameters(), 1e-3)
    revival = Revival(network, optimiser, 3, torch.Generator().manual_seed(0))
    for bias in (1, -100, -100):
        hidden.bias.data[DEAD[0]] = bias
        update(network, optimiser, obs)
        revival.after_update()
    assert (hidden.bias < -50).nonzero().flatten().tolist() == DEAD[:1]
