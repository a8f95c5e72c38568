"""Untrained networks."""

from contextlib import closing

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.networks.architecture import Architecture, Head
from robustbench_rl.networks.layers import Centre
from robustbench_rl.networks.network import Network
from robustbench_rl.seeds import derive
from robustbench_rl.training.games import Games
from robustbench_rl.training.presets import NETWORKS
from robustbench_rl.training.settings import Settings

_CALIBRATION_STEPS = 250


def architecture_for(name: str, head: Head, env: EnvSpec) -> Architecture:
    info = describe(env)
    return Architecture(
        obs_shape=info.obs_shape, actions=info.actions, head=head, **{"inputs": "centred", **NETWORKS[name]}
    )


def fresh_network(architecture: Architecture, env: EnvSpec, settings: Settings) -> Network:
    """Seeded weights, with the input centred on what random play sees."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive(settings.seed, "weights"))
        network = Network(architecture)
    if architecture.head == "actor-critic":  # start close to the uniform policy
        last = network.head[-1]
        assert isinstance(last, nn.Linear)
        last.weight.data *= 0.01
        nn.init.zeros_(last.bias)
    centre, seen = network.trunk[0], random_play(env, settings)
    assert isinstance(centre, Centre)
    centre.fit(seen, seen.mean(0))
    return network


def random_play(env: EnvSpec, settings: Settings) -> Tensor:
    rng = np.random.default_rng(derive(settings.seed, "calibration"))
    with closing(Games(env, 4, settings, rng)) as games:
        seen = [games.step(rng.integers(games.actions, size=4)).next_obs for _ in range(_CALIBRATION_STEPS)]
    return to_tensor(np.concatenate(seen))
