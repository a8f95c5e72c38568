"""Fitting a policy to the evaluator: its inputs' range and layout, the form of its scores, and action masks."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.kinds import card_network
from robustbench_rl.agents.outputs import Reading, Scores
from robustbench_rl.agents.policy import ModulePolicy, Policy, State, acts_greedily, is_hooked
from robustbench_rl.envs.encoding import NO_GAIN, Encoding, RawForm
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.layers import Centre, Rearrange


def input_layers(
    obs_shape: tuple[int, ...], given: Encoding, wanted: Encoding, layout: RawForm | None
) -> list[nn.Module]:
    """Layers that re-encode observations, and may put them in the game's own layout. Bounds can pass each of them."""
    if given == wanted:
        given = wanted = Encoding()
    layers = [] if given.gain == NO_GAIN else [_affine(obs_shape, np.reciprocal(given.gain))]
    given, gain, wanted = given._replace(gain=NO_GAIN), wanted.gain, wanted._replace(gain=NO_GAIN)
    if (given.shift, given.scale) != (wanted.shift, wanted.scale):
        shift = np.subtract(given.shift, wanted.shift) / wanted.scale
        layers.append(_affine(obs_shape, np.divide(given.scale, wanted.scale), shift))
    if given != wanted and np.isfinite([wanted.low, wanted.high]).any():
        layers.append(nn.Hardtanh(wanted.low, wanted.high))
    if gain != NO_GAIN:
        layers.append(_affine(obs_shape, gain))
    if layout and (layout.channels_last or layout.shape != obs_shape):
        layers.append(Rearrange(layout.shape, layout.channels_last))
    return layers


def _affine(obs_shape: tuple[int, ...], scale: ArrayLike, shift: ArrayLike = 0.0) -> nn.Module:
    layer = Centre(obs_shape)
    layer.scale.copy_(torch.tensor(scale))
    layer.shift.copy_(torch.tensor(shift))
    return layer


def wrap(layers: list[nn.Module], policy: Policy) -> Policy:
    if not layers:
        return policy
    if type(policy) is not ModulePolicy or card_network(policy):
        return (_Wrapped if acts_greedily(policy) else _ActingWrapped)(nn.Sequential(*layers), policy)
    module = policy.module
    inner = module if type(module) is nn.Sequential and not is_hooked(module) else [module]
    return ModulePolicy(nn.Sequential(*layers, *inner))


def unwrap(policy: Policy) -> tuple[list[nn.Module], Policy]:
    """The input layers and the inner policy that `wrap` was given."""
    if not isinstance(policy, _Wrapped):
        return [], policy
    layers, inner = unwrap(policy.policy)
    return [*policy.inputs.children(), *layers], inner


class _Wrapped(Policy):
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


class _ActingWrapped(_Wrapped):
    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        return self.policy.act(self.inputs(obs), state, rng)


def read_as(reading: Reading, policy: Policy) -> Policy:
    """The policy, giving plain scores."""
    if reading == Reading():
        return policy
    if type(policy) is ModulePolicy:
        return ModulePolicy(Scores(policy.module, reading))
    return (_Read if acts_greedily(policy) else _ActingRead)(reading, policy)


class _Read(_Wrapped):
    def __init__(self, reading: Reading, policy: Policy) -> None:
        super().__init__(nn.Sequential(), policy)
        self.reading = reading

    def scores(self, obs: Tensor, state: State) -> Tensor:
        return self.reading.scores_from(lambda: self.policy.scores(obs, state))


class _ActingRead(_Read, _ActingWrapped):
    pass


class Masked(Policy):
    """Each observation ends with a 1 for each action that is allowed. The others get the score minus infinity."""

    def __init__(self, policy: Policy, actions: int) -> None:
        super().__init__()
        if not acts_greedily(policy):
            raise UsageError("A policy with its own act() cannot be held to action masks. Pass --no-masks.")
        self.policy, self.actions = policy, actions

    def scores(self, obs: Tensor, state: State) -> Tensor:
        mask = obs[:, -self.actions :]
        ruled_out = mask < mask.amax(1, keepdim=True) / 2  # so a mask that allows nothing rules nothing out
        return self.policy.scores(obs[:, : -self.actions], state).masked_fill(ruled_out, -torch.inf)

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        return self.policy.next_state(obs[:, : -self.actions], state, action)

    def initial_state(self) -> State:
        return self.policy.initial_state()
