"""How each kind of network that a card can name acts. MuZero has a file of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.muzero import muzero_policy
from robustbench_rl.agents.policy import ModulePolicy, Policy, State
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.layers import Quantiles, even_quantiles
from robustbench_rl.networks.muzero import MuZeroNetwork
from robustbench_rl.networks.network import CardNetwork, Network
from robustbench_rl.networks.recurrent import RecurrentNetwork
from robustbench_rl.networks.user import UserNetwork
from robustbench_rl.networks.world_model import WorldModelNetwork
from robustbench_rl.specs.loading import ActOptions


class SampledQuantiles(Policy):
    averaged = True

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module = network

    def scores(self, obs: Tensor, state: State) -> Tensor:
        """The mean over all draws, which the attacker cannot foresee. The grid resolves every cosine."""
        return self.module.quantile_values(obs, even_quantiles(Quantiles.COSINES, obs.device)).mean(1)

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        return self.module.quantile_values(obs, rng.uniform(Quantiles.ACTING)).mean(1).argmax(1), state


def iqn_policy(network: Network, options: ActOptions) -> Policy:
    return SampledQuantiles(network) if options.quantiles == "sampled" else ModulePolicy(network)


class RecurrentPolicy(Policy):
    def __init__(self, network: RecurrentNetwork) -> None:
        super().__init__()
        self.module = network

    def initial_state(self) -> State:
        return self.module.empty_memory()

    def scores(self, obs: Tensor, state: State) -> Tensor:
        assert state is not None
        return self.module.mean(self.module.remember(obs, state))

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        assert state is not None
        return self.module.remember(obs, state)


class WorldModelPolicy(Policy):
    deterministic = True

    def __init__(self, network: WorldModelNetwork) -> None:
        super().__init__()
        self.module = network

    def initial_state(self) -> State:
        return torch.zeros(self.module.world.memory_size)

    def _scores_and_latent(self, obs: Tensor, memory: State) -> tuple[Tensor, Tensor]:
        assert memory is not None
        latent = self.module.latent(obs)
        return self.module.controller(self.module.features(obs, latent, memory)), latent

    def scores(self, obs: Tensor, state: State) -> Tensor:
        return self._scores_and_latent(obs, state)[0]

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        assert state is not None
        return self.module.remember(self.module.latent(obs), action, state)

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        assert state is not None
        scores, latent = self._scores_and_latent(obs, state)
        action = scores.argmax(1)
        return action, self.module.remember(latent, action, state)


class Kind(NamedTuple):
    network: type[CardNetwork]
    policy: Callable[[Any, ActOptions], Policy]
    options: tuple[str, ...] = ()


KINDS = {
    **dict.fromkeys(
        ("dueling", "plain", "actor-critic", "gaussian"), Kind(Network, lambda network, _: ModulePolicy(network))
    ),
    "quantile": Kind(Network, iqn_policy, ("quantiles",)),
    "muzero": Kind(MuZeroNetwork, muzero_policy, ("search", "simulations")),
    "world-model": Kind(WorldModelNetwork, lambda network, _: WorldModelPolicy(network)),
    "gaussian-lstm": Kind(RecurrentNetwork, lambda network, _: RecurrentPolicy(network)),
}


def build_network(architecture: Architecture) -> CardNetwork:
    return KINDS[architecture.head].network(architecture)


def policy_of(network: CardNetwork, options: ActOptions | None = None) -> Policy:
    return KINDS[network.architecture.head].policy(network, options or ActOptions())


def card_network(policy: Policy) -> CardNetwork | None:
    """The weights behind a policy that `policy_of` made, if all their layers are ours."""
    network = getattr(policy, "module", None)
    ours = type(policy).__module__.startswith(__package__) and isinstance(network, CardNetwork)
    ours = ours and not isinstance(network, UserNetwork)
    return network if ours else None
