"""A user's own module, as a network that DQN and PPO can train."""

from torch import Tensor, nn

from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import Network, ScoreNetwork
from robustbench_rl.user_code.imports import user_code


class UserNetwork(ScoreNetwork):
    """The module gives only scores, so PPO gets a critic beside it, with the layers that the architecture lists.

    The module stays in evaluation mode: what is trained, attacked and bounded is then one function of one row.
    """

    def __init__(self, architecture: Architecture, module: nn.Module) -> None:
        super().__init__(architecture)
        self.module = module.eval()
        self.critic = Network(architecture.encoder(1)) if architecture.head == "actor-critic" else None

    def forward(self, obs: Tensor) -> Tensor:
        """The module gets a copy, which it may change, and may squeeze a batch of one."""
        with user_code(f"The network {type(self.module).__name__}"):
            return self.module(obs.clone()).reshape(len(obs), -1)

    def decision_scores(self, obs: Tensor) -> Tensor:
        return self(obs)

    def encode(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        return obs, None

    def scores(self, features: Tensor) -> Tensor:
        return self(features)

    def state_value(self, features: Tensor) -> Tensor:
        assert self.critic is not None
        return self.critic(features).squeeze(1)

    def decision_layers(self) -> nn.Module:
        return self.module
