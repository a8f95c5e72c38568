"""Untrained networks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_rl.agents.kinds import build_network
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.learning.normalising import RunningNormaliser, wants_normaliser
from robustbench_rl.networks.architecture import Architecture, UserModule
from robustbench_rl.networks.layers import Centre
from robustbench_rl.networks.network import CardNetwork
from robustbench_rl.networks.user import UserNetwork
from robustbench_rl.play.training_games import VectorEnv
from robustbench_rl.seeds import derive
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.specs.presets import NETWORKS
from robustbench_rl.specs.training import Settings
from robustbench_rl.user_code.generators import GlobalGenerators

_CALIBRATION_STEPS = 250
_QUANTILE_UNITS = 64
_GAUSSIAN_MLP = (64, 64)  # as in the papers on robust control


def architecture_for(name: str, head: Mapping[str, Any], env: EnvSpec) -> Architecture:
    info, trunk = describe(env), {"inputs": "centred", **NETWORKS[name]}
    if head["head"] == "quantile" and name != "nature":  # a layer of its own, since it runs once for each quantile
        trunk["hidden"] = (*trunk.get("hidden", ()), _QUANTILE_UNITS)
    if not info.action_space.choices:
        head = {"head": "gaussian"}
        trunk |= {"hidden": _GAUSSIAN_MLP} if name == "mlp" else {}
        trunk |= {"inputs": "raw"} if wants_normaliser(env) else {}
    return Architecture(obs_shape=info.obs_shape, actions=info.actions, **head, **trunk)


def fresh_network(env: EnvSpec, settings: Settings) -> CardNetwork:
    """Seeded weights, with the input centred on what random play sees."""
    architecture = architecture_for(settings.network, settings.head(describe(env).extra_inputs), env)
    with seeded(settings.seed, "weights"):
        network = build_network(architecture)
    if architecture.head in ("actor-critic", "gaussian"):  # start close to the uniform policy, or to no action
        *_, last = network.get_submodule("head").children()
        assert isinstance(last, nn.Linear)
        last.weight.data *= 0.01
        nn.init.zeros_(last.bias)
    if architecture.head == "gaussian" and wants_normaliser(env):
        network.normaliser = RunningNormaliser(architecture.obs_shape, env.eps_scale)
    else:
        _centre(network, random_play(env, settings))
    return network


def user_network_for(module: nn.Module, factory: str | None, agent: str, env: EnvSpec) -> UserNetwork:
    """The user's module, for PPO with an untrained critic."""
    info, own = describe(env), UserModule(factory=factory)
    if agent == "dqn":
        return UserNetwork(Architecture(obs_shape=info.obs_shape, actions=info.actions, head="plain", own=own), module)
    side = min(info.obs_shape[1:], default=0)
    critic = "narrow" if side >= 36 else "tiny" if side >= 8 else "mlp"
    with seeded("critic"):
        network = UserNetwork(architecture_for(critic, {"head": "actor-critic", "own": own}, env), module)
    assert network.critic is not None
    _centre(network.critic, random_play(env, Settings()))
    return network


def calibrate_batch_norm(network: nn.Module, env: EnvSpec, settings: Settings) -> None:
    """Give an untrained network's BatchNorm layers the statistics of random play, which they then keep."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]
    if layers:
        for layer in layers:
            layer.train().reset_running_stats()
            layer.momentum = None  # a plain average, here of one batch
        with torch.no_grad():
            network(random_play(env, settings))
        for layer in layers:
            layer.eval()


def _centre(network: nn.Module, seen: Tensor) -> None:
    next(layer for layer in network.modules() if isinstance(layer, Centre)).fit(seen, seen.mean(0))


def seeded(*key: int | str) -> AbstractContextManager[None]:
    """Seeds torch's global generator, from which new layers draw their weights."""
    return GlobalGenerators(derive(*key)).in_use()


def random_play(env: EnvSpec, settings: Settings) -> Tensor:
    rng = np.random.default_rng(derive(settings.seed, "calibration"))
    with closing(VectorEnv(env, 4, settings, rng)) as envs:
        seen = [
            envs.step(np.array([envs.action_space.random(rng) for _ in range(4)])).next_obs
            for _ in range(_CALIBRATION_STEPS)
        ]
    return to_tensor(np.concatenate(seen))
