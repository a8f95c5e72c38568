"""Untrained networks."""

from contextlib import closing

import numpy as np
import torch
from torch import nn

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.networks.architecture import Architecture, Head
from robustbench_rl.networks.layers import Centre
from robustbench_rl.networks.network import Network
from robustbench_rl.seeds import derive
from robustbench_rl.training.games import Games
from robustbench_rl.training.presets import NETWORKS
from robustbench_rl.training.settings import Settings

_CALIBRATION_STEPS = 250


def architecture_for(agent: str, env: EnvInfo, settings: Settings) -> Architecture:
    head: Head = "actor-critic" if agent == "ppo" else "dueling" if settings.plain().get("dueling") else "plain"
    return Architecture(
        obs_shape=env.obs_shape, actions=env.actions, head=head, centred=True, **NETWORKS[settings.network]
    )


def fresh_network(agent: str, env: EnvInfo, settings: Settings) -> Network:
    """Seeded weights, with the input centred on what random play sees."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive(settings.seed, "weights"))
        network = Network(architecture_for(agent, env, settings))
    if agent == "ppo":  # start close to the uniform policy
        last = network.head[-1]
        assert isinstance(last, nn.Linear)
        last.weight.data *= 0.01
        nn.init.zeros_(last.bias)
    rng = np.random.default_rng(derive(settings.seed, "calibration"))
    with closing(Games(env.spec, 4, settings.levels, rng)) as games:
        seen = [games.step(rng.integers(env.actions, size=4)).next_obs for _ in range(_CALIBRATION_STEPS)]
    centre = network.trunk[0]
    assert isinstance(centre, Centre)
    centre.fit(to_tensor(np.concatenate(seen)))
    return network
