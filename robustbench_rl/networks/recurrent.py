"""The recurrent Gaussian policy of ATLA (Zhang et al., 2021): a linear embedding, one LSTM and a linear output."""

import torch
from torch import Tensor, nn

from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import CardNetwork


class RecurrentNetwork(CardNetwork):
    """A memory is [B, 2, H]: the LSTM's output, then its cell."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        (inputs,), (size,) = architecture.obs_shape, architecture.hidden
        self.embedding = nn.Linear(inputs, size)
        self.lstm = nn.LSTMCell(size, size)
        self.output = nn.Linear(size, architecture.actions)

    def layers_on_the_input(self) -> list[nn.Linear]:
        return [self.embedding]

    def empty_memory(self) -> Tensor:
        """The memory at the start of an episode, without a batch axis."""
        return self.output.weight.new_zeros(2, self.lstm.hidden_size)

    def remember(self, obs: Tensor, memory: Tensor) -> Tensor:
        return torch.stack(self.lstm(self.embedding(obs), memory.unbind(1)), 1)

    def mean(self, memory: Tensor) -> Tensor:
        """The mean action, from a memory that includes the newest observation."""
        return self.output(memory[:, 0])
