"""The critics of agents with box actions, which an attack can climb down."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustbench_rl.agents.inputs import unwrap
from robustbench_rl.agents.policy import ModulePolicy, Policy, builtin_network


class Critic(NamedTuple):
    module: nn.Module  # gives [B, 1]
    rates_actions: bool  # whether it is Q(obs, action), or V(obs)


class PolicyWithCritic(ModulePolicy):
    def __init__(self, module: nn.Module, critic: Critic) -> None:
        super().__init__(module)
        self.critic, self.rates_actions = critic


class MeanOfQNetworks(nn.Module):
    """The mean of several critics, each of which takes an observation's features and an action scaled to -1..1."""

    def __init__(self, features: nn.Module, to_unit: nn.Module, networks: list[nn.Module]) -> None:
        super().__init__()
        self.features, self.to_unit, self.networks = features, to_unit, nn.ModuleList(networks)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        both = torch.cat([self.features(obs), self.to_unit(action)], 1)
        return torch.cat([network(both) for network in self.networks], 1).mean(1, keepdim=True)


class _WrappedCritic(nn.Module):
    def __init__(self, inputs: list[nn.Module], critic: nn.Module) -> None:
        super().__init__()
        self.inputs, self.critic = nn.Sequential(*inputs), critic

    def forward(self, obs: Tensor, *action: Tensor) -> Tensor:
        return self.critic(self.inputs(obs), *action)


def critic_of(policy: Policy) -> Critic | None:
    """A copy that takes what the policy takes. It is in float64, so that no sign of a gradient depends on its batch."""
    inputs, inner = unwrap(policy)
    if isinstance(inner, PolicyWithCritic):
        found = Critic(inner.critic, inner.rates_actions)
    elif (network := builtin_network(inner)) and network.architecture.head == "gaussian" and network.value:
        found = Critic(nn.Sequential(network.trunk, network.value), rates_actions=False)
    else:
        return None
    return found._replace(module=copy.deepcopy(_WrappedCritic(inputs, found.module)).double().requires_grad_(False))
