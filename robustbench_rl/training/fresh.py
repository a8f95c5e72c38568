"""Untrained networks."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_rl.agents.kinds import build_network
from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.layers import Centre
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.seeds import derive
from robustbench_rl.training.games import Games
from robustbench_rl.training.presets import NETWORKS
from robustbench_rl.training.settings import Settings

_CALIBRATION_STEPS = 250
_QUANTILE_UNITS = 64


def architecture_for(name: str, head: Mapping[str, Any], env: EnvSpec) -> Architecture:
    info, trunk = describe(env), {"inputs": "centred", **NETWORKS[name]}
    if head["head"] == "quantile" and name != "nature":  # a layer of its own, since it runs once for each quantile
        trunk["hidden"] = (*trunk.get("hidden", ()), _QUANTILE_UNITS)
    return Architecture(obs_shape=info.obs_shape, actions=info.actions, **head, **trunk)


def fresh_network(env: EnvSpec, settings: Settings) -> CardNetwork:
    """Seeded weights, with the input centred on what random play sees."""
    architecture = architecture_for(settings.network, settings.head(describe(env).extra_inputs), env)
    with seeded(settings.seed, "weights"):
        network = build_network(architecture)
    if architecture.head == "actor-critic":  # start close to the uniform policy
        last = network.get_submodule("head.0")
        assert isinstance(last, nn.Linear)
        last.weight.data *= 0.01
        nn.init.zeros_(last.bias)
    seen = random_play(env, settings)
    next(layer for layer in network.modules() if isinstance(layer, Centre)).fit(seen, seen.mean(0))
    return network


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """For building layers, which draw from torch's global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive(*key))
        yield


def random_play(env: EnvSpec, settings: Settings) -> Tensor:
    rng = np.random.default_rng(derive(settings.seed, "calibration"))
    with closing(Games(env, 4, settings, rng)) as games:
        seen = [games.step(rng.integers(games.actions, size=4)).next_obs for _ in range(_CALIBRATION_STEPS)]
    return to_tensor(np.concatenate(seen))
