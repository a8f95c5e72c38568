"""IQN with sampled quantiles. With evenly spaced ones it is an ordinary network."""

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.options import ActOptions
from robustbench_rl.agents.policy import ModulePolicy, Policy, State
from robustbench_rl.networks.layers import Quantiles, even_quantiles
from robustbench_rl.networks.network import Network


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
