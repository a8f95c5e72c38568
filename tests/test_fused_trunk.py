import copy
import gc
import weakref

import pytest
import torch

from robustbench_rl.accel.mixed_precision import FusedTrunk, in_bfloat16
from robustbench_rl.networks.architecture import NATURE_CONVS, Architecture
from robustbench_rl.networks.network import Network, channels_last, he_initialise

SHAPES = {
    "small": {"convs": ((16, 8, 4), (32, 4, 2)), "hidden": (128,), "head": "actor-critic", "inputs": "centred"},
    "nature": {"convs": NATURE_CONVS, "hidden": (64,), "head": "dueling"},
    "odd sides": {"convs": ((8, 4, 4), (8, 4, 2), (8, 3, 2)), "hidden": (32, 16), "head": "dueling"},
    "folded twice": {"convs": ((4, 8, 4), (8, 4, 2)), "hidden": (16,), "head": "quantile"},
}


def network_of(shape):
    torch.manual_seed(0)
    network = Network(Architecture(obs_shape=(2, 84, 84), actions=3, **shape))
    he_initialise(network)
    channels_last(network)
    return network


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_fused_trunk_gives_the_scores_and_gradients_of_float32(shape):
    exact, obs = network_of(shape), torch.rand(8, 2, 84, 84)
    reduced, weights = copy.deepcopy(exact), torch.rand(8, 3)
    with in_bfloat16(reduced):
        assert isinstance(reduced.trunk[-1], FusedTrunk)
        scores = reduced(obs)
    torch.testing.assert_close(scores, exact(obs), atol=0.03, rtol=0.03)
    for each in (scores, exact(obs)):
        (each * weights).sum().backward()
    for ours, theirs in zip(reduced.trunk.parameters(), exact.trunk.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.2 * theirs.grad.norm()  # a few ReLUs fall the other way


def test_a_network_is_whole_again_after_an_interrupted_update():
    network = network_of(SHAPES["small"])
    names = list(network.state_dict())
    with pytest.raises(KeyboardInterrupt), in_bfloat16(network):
        raise KeyboardInterrupt
    assert list(network.state_dict()) == names


def test_features_are_freed_without_the_garbage_collector():
    network = network_of(SHAPES["small"])
    gc.disable()
    try:
        with in_bfloat16(network):
            node = weakref.ref(network.trunk(torch.rand(2, 2, 84, 84)).grad_fn)
        assert node() is None
    finally:
        gc.enable()
