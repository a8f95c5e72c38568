"""Giving a policy its inputs in another range or layout than the attacker works on."""

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.policy import ModulePolicy, Policy, State, acts_greedily, is_hooked
from robustbench_rl.envs.encoding import Encoding, RawForm
from robustbench_rl.networks.layers import Centre, Rearrange


def input_layers(
    obs_shape: tuple[int, ...], given: Encoding, wanted: Encoding, layout: RawForm | None
) -> list[nn.Module]:
    """From observations in one encoding to another, and perhaps to the game's own layout. Bounds know each layer."""
    layers: list[nn.Module] = []
    if (given.shift, given.scale) != (wanted.shift, wanted.scale):
        affine = Centre(obs_shape)
        affine.scale.copy_(torch.tensor(np.divide(given.scale, wanted.scale)))
        affine.shift.copy_(torch.tensor(np.subtract(given.shift, wanted.shift) / wanted.scale))
        layers.append(affine)
    if given != wanted and np.isfinite([wanted.low, wanted.high]).any():
        layers.append(nn.Hardtanh(wanted.low, wanted.high))
    if layout and (layout.channels_last or layout.shape != obs_shape):
        layers.append(Rearrange(layout.shape, layout.channels_last))
    return layers


def behind(layers: list[nn.Module], policy: Policy) -> Policy:
    if not layers:
        return policy
    if type(policy) is not ModulePolicy or card_network(policy):
        return (_Behind if acts_greedily(policy) else _ActingBehind)(nn.Sequential(*layers), policy)
    module = policy.module
    inner = module if type(module) is nn.Sequential and not is_hooked(module) else [module]
    return ModulePolicy(nn.Sequential(*layers, *inner))


def taken_apart(policy: Policy) -> tuple[list[nn.Module], Policy]:
    """What `behind` made one of our networks' policies from."""
    if not isinstance(policy, _Behind):
        return [], policy
    layers, inner = taken_apart(policy.policy)
    return [*policy.inputs.children(), *layers], inner


class _Behind(Policy):
    def __init__(self, inputs: nn.Module, policy: Policy) -> None:
        super().__init__()
        self.inputs, self.policy, self.averaged = inputs, policy, policy.averaged

    def scores(self, obs: Tensor, state: State) -> Tensor:
        return self.policy.scores(self.inputs(obs), state)

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        return self.policy.next_state(self.inputs(obs), state, action)

    def initial_state(self) -> State:
        return self.policy.initial_state()

    @property
    def deterministic(self) -> bool:
        return self.policy.deterministic


class _ActingBehind(_Behind):
    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        return self.policy.act(self.inputs(obs), state, rng)
