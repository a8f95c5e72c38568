"""An untrained recurrent policy for Acrobot, as a user writes one."""

import torch
from torch import Tensor, nn
from users_agents import ACROBOT_INPUTS, ACTIONS, seeded

import robustbench_rl as rb


class Recurrent(rb.Policy):
    def __init__(self) -> None:
        super().__init__()
        size = seeded("lstm").randint(32, 128)
        self.cell, self.head = nn.LSTMCell(ACROBOT_INPUTS, size), nn.Linear(size, ACTIONS)

    def initial_state(self) -> Tensor:
        return torch.zeros(2, self.cell.hidden_size)

    def next_state(self, obs: Tensor, state: Tensor | None, action: Tensor | None = None) -> Tensor:
        assert state is not None
        return torch.stack(self.cell(obs, (state[:, 0], state[:, 1])), 1)

    def scores(self, obs: Tensor, state: Tensor | None) -> Tensor:
        return self.head(self.next_state(obs, state)[:, 0])
