"""For each head that a card can name: its network, its policy and the ways of acting that it offers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from robustbench_rl.agents.iqn import iqn_policy
from robustbench_rl.agents.muzero import muzero_policy
from robustbench_rl.agents.options import ActOptions
from robustbench_rl.agents.policy import ModulePolicy, Policy
from robustbench_rl.agents.recurrent import RecurrentPolicy
from robustbench_rl.agents.world_model import WorldModelPolicy
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.muzero import MuZeroNetwork
from robustbench_rl.networks.network import CardNetwork, Network
from robustbench_rl.networks.own import OwnNetwork
from robustbench_rl.networks.recurrent import RecurrentNetwork
from robustbench_rl.networks.world_model import WorldModelNetwork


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
    ours = ours and not isinstance(network, OwnNetwork)
    return network if ours else None
