"""Turning any model into the network that a learner starts from."""

import copy

import torch
from torch import nn

from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import ModulePolicy
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import CardNetwork, Network
from robustbench_rl.training.agent_settings import AGENTS
from robustbench_rl.zoo.model import Model


def agent_for(parent: Model | None, asked: str | None) -> str:
    """The kind of agent to train: the parent's, unless it has none."""
    if parent is None or parent.agent == "own":
        if asked is None:
            raise UsageError(f"Say which learner to use with --agent: {', '.join(AGENTS)}.")
        return asked.lower()
    if asked and {asked.lower(), parent.agent} == {"ppo", "rnd-ppo"}:  # the same network
        return asked.lower()
    if asked and asked.lower() != parent.agent:
        raise UsageError(
            f"{parent.name} is a {parent.agent} agent, and {asked} cannot go on from its scores. Leave out --agent."
        )
    return parent.agent


def parent_network(parent: Model, agent: str) -> CardNetwork:
    if (ours := card_network(parent.policy)) and parent.agent != "own":
        return copy.deepcopy(ours).requires_grad_()
    if agent not in ("dqn", "ppo", "rnd-ppo"):
        raise UnsupportedError(f"{agent} cannot go on from a module of your own. Use --agent dqn or ppo.")
    module = parent.policy.module if isinstance(parent.policy, ModulePolicy) else parent.policy
    if network := _rebuilt(module, parent, agent):
        return network
    raise UnsupportedError(
        f"{parent.name} cannot be trained, because a model card cannot describe it. Training takes an "
        "nn.Sequential of unpadded Conv2d layers, Flatten and Linear layers, with a ReLU after each but the last."
    )


def _rebuilt(module: nn.Module, parent: Model, agent: str) -> Network | None:
    """One of our networks with the module's weights, if it then gives the module's scores."""
    convs = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    dense = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    env = describe(parent.env)
    architecture = Architecture(
        obs_shape=env.obs_shape,
        actions=env.actions,
        head="actor-critic" if agent.endswith("ppo") else "plain",
        convs=tuple((layer.out_channels, layer.kernel_size[0], layer.stride[0]) for layer in convs),
        hidden=tuple(layer.out_features for layer in dense[:-1]),
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)  # PPO's value head is new
        network, obs = Network(architecture), torch.rand(16, *env.obs_shape)
        ours = [layer for layer in network.decision_layers() if isinstance(layer, nn.Conv2d | nn.Linear)]
        try:
            for layer, theirs in zip(ours, [*convs, *dense], strict=True):
                layer.load_state_dict(theirs.state_dict())
            return network if torch.allclose(network(obs), module(obs), rtol=1e-4, atol=1e-5) else None
        except (RuntimeError, ValueError):
            return None
