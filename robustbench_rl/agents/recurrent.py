"""How an agent with an LSTM acts."""

from torch import Tensor

from robustbench_rl.agents.policy import Policy, State
from robustbench_rl.networks.recurrent import RecurrentNetwork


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
