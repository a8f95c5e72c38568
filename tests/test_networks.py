import pytest
import torch
from torch import nn

from robustbench_rl.accel import packed
from robustbench_rl.accel.batch_sizes import FixedBatchSizes
from robustbench_rl.accel.frozen import search_copy
from robustbench_rl.attacks.victim import input_gradient
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import Network
from robustbench_rl.networks.space_to_depth import Conv
from robustbench_rl.spaces.losses import log_odds_against


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "side"), [(1, 8, 4, 84), (4, 8, 4, 20), (3, 4, 2, 10), (1, 3, 3, 9), (1, 4, 2, 11)]
)
def test_the_folded_convolution_is_the_plain_one(channels, kernel, stride, side):
    ours, plain = Conv(channels, 5, kernel, stride), nn.Conv2d(channels, 5, kernel, stride)
    plain.load_state_dict(ours.state_dict())
    obs = torch.rand(4, channels, side, side)[1:].requires_grad_()
    results = [
        (out := layer(obs), *torch.autograd.grad(out.square().sum(), [obs, layer.weight])) for layer in (ours, plain)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "shape",
    [
        {"head": "dueling", "convs": ((8, 4, 2), (6, 3, 2)), "hidden": (16,), "inputs": "centred"},
        {"head": "plain", "convs": ((8, 2, 2), (6, 4, 2)), "hidden": (16,)},
        {"head": "actor-critic", "impala": (4, 6), "hidden": (16,)},
        {"head": "plain", "hidden": (16, 16)},
    ],
)
def test_the_search_copy_has_the_networks_gradients(shape):
    network, obs = Network(Architecture(obs_shape=(3, 16, 16), actions=4, **shape)), torch.rand(5, 3, 16, 16)
    for centre in network.input_layers():
        centre.fit(obs * torch.tensor([0.1, 1, 3])[:, None, None], usual=obs[0])
    action = network(obs).argmax(1)
    gradients = [
        input_gradient(net, lambda z: log_odds_against(z, action), obs)
        for net in (network, search_copy(network, torch.float32))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-7)
    assert gradients[0].abs().max() > 1e-5


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_the_search_copy_keeps_the_plain_layers_if_the_private_operators_change(fault, monkeypatch):
    network = Network(Architecture(obs_shape=(8, 8, 8), actions=3, head="plain", convs=((4, 3, 2),), hidden=(8,)))
    obs = torch.rand(2, 8, 8, 8)
    if fault == "missing":
        monkeypatch.setattr(packed, "_ops", object())
    else:
        monkeypatch.setattr(packed.PackedLinear, "_transposed", lambda self, gradient: torch.ones(3, 36))
    monkeypatch.setattr(packed, "available", packed.available.__wrapped__)
    frozen = search_copy(network, torch.float32)
    assert not any(isinstance(layer, packed.Chain) for layer in frozen)
    torch.testing.assert_close(frozen(obs), network(obs))


def test_the_guard_admits_the_private_operators_where_they_are_meant_to_work():
    assert packed.available() == torch.backends.cpu.get_cpu_capability().startswith("AVX")


def test_fixed_batch_sizes_hide_a_kernel_that_rounds_by_batch_size():
    def kernel(obs):
        return obs + (1e-3 if len(obs) > 16 else 0)

    fixed = FixedBatchSizes.probe(kernel, torch.rand(8, 3, 1))
    assert list(filter(fixed.agrees, fixed.candidates)) == [*range(1, 11), 12, 14, 16]
    for rows in range(1, 70):
        obs = torch.rand(rows, 3, 1)
        assert torch.equal(fixed.map(kernel, obs), obs)


@pytest.mark.parametrize("by_seed", [True, False])
def test_where_the_place_matters_each_row_keeps_its_own(by_seed):
    sizes = []

    def kernel(obs):
        sizes.append(len(obs))
        return obs + torch.arange(len(obs))[:, None]

    fixed, obs = FixedBatchSizes.probe(kernel, torch.rand(8, 3)), torch.rand(100, 3)
    whole = fixed.map(kernel, obs, places=list(range(100)) if by_seed else None)
    for rows in ([5], [99, 3, 67], list(range(40, 90))):
        sizes.clear()
        assert torch.equal(fixed.map(kernel, obs[rows], places=rows if by_seed else None), whole[rows])
    assert set(sizes) == {64}
    assert len(sizes) <= (1 if by_seed else 6)


def test_fixed_batch_sizes_refuse_a_size_that_agrees_on_only_some_rows():
    sample = torch.arange(8.0)[:, None, None]
    assert FixedBatchSizes.probe(lambda obs: obs + (len(obs) == 1) * (obs == 5), sample).size_for(1) == 2


@pytest.mark.parametrize(("repeats_after", "period", "size"), [(4, 8, 24), (5, 64, 64)])
def test_a_kernel_that_rounds_by_place_gets_the_smallest_batch_that_keeps_each_result(repeats_after, period, size):
    def kernel(obs):
        return obs + 1e-3 * (torch.arange(len(obs)) % repeats_after + (len(obs) > 64))[:, None]

    fixed, obs = FixedBatchSizes.probe(kernel, torch.rand(8, 3)), torch.rand(150, 3)
    assert (fixed.period, [batch.size for batch in fixed.batches(obs[:20], list(range(20)))]) == (period, [size])
    alone = torch.cat([fixed.map(kernel, obs[[place]], places=[place]) for place in range(150)])
    for count in (2, 9, 20, 64, 150):
        rows = torch.randperm(150, generator=torch.Generator().manual_seed(count))[:count]
        assert torch.equal(fixed.map(kernel, obs[rows], places=rows.tolist()), alone[rows])
