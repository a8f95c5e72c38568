"""The actor of sb3-contrib's RecurrentPPO."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from robustbench_rl.agents.policy import Policy, State


class LstmPolicy(Policy):
    """A state is [B, layers, 2, H]: each layer's output, then its cell. `lstm` holds the weights of an nn.LSTM."""

    def __init__(self, features: nn.Module, lstm: Mapping[str, Tensor], head: nn.Module) -> None:
        super().__init__()
        self.features, self.head, self.cells = features, head, nn.ModuleList()
        if other := [key for key in lstm if "_reverse" in key or "weight_hr" in key]:
            raise ValueError(f"its LSTM has {other[0]}")
        while (suffix := f"_l{len(self.cells)}") and f"weight_ih{suffix}" in lstm:
            weights = {key.removesuffix(suffix): value for key, value in lstm.items() if key.endswith(suffix)}
            self.size = weights["weight_hh"].shape[1]
            self.cells.append(nn.LSTMCell(weights["weight_ih"].shape[1], self.size, bias="bias_ih" in weights))
            self.cells[-1].load_state_dict(weights)

    def initial_state(self) -> State:
        return torch.zeros(len(self.cells), 2, self.size)

    def _remember(self, obs: Tensor, state: State) -> Tensor:
        assert state is not None
        values, layers = self.features(obs), []
        for cell, memory in zip(self.cells, state.unbind(1), strict=True):
            values, inner = cell(values, memory.unbind(1))
            layers.append(torch.stack([values, inner], 1))
        return torch.stack(layers, 1)

    def scores(self, obs: Tensor, state: State) -> Tensor:
        return self.head(self._remember(obs, state)[:, -1, 0])

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        return self._remember(obs, state)
