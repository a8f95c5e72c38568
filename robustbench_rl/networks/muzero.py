"""MuZero's three networks (Schrittwieser et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.networks.network import CardNetwork, Network, dense, he_initialise


class MuZeroNetwork(CardNetwork):
    """Rewards and values come out as logits over a support; `scalar` reads them."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        assert architecture.planner
        self.planner = planner = architecture.planner
        state, width, bins = planner.state_size, planner.width, 2 * planner.support + 1
        self.representation = Network(architecture.encoder(state))
        self.dynamics = nn.Sequential(*dense(state + architecture.actions, (width,)), nn.Linear(width, state + bins))
        self.prediction = nn.Sequential(*dense(state, (width,)), nn.Linear(width, architecture.actions + bins))
        he_initialise(self)
        with torch.no_grad():  # no preferences at first, since the search would magnify them
            self.prediction.get_parameter("2.weight").zero_()
            self.dynamics.get_parameter("2.weight").zero_()

    def represent(self, obs: Tensor) -> Tensor:
        return _min_max_scaled(self.representation(obs))

    def imagine(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and the reward's logits."""
        size = state.shape[1]
        # Scaled, so that the one number which says what was done is not lost among the state's many.
        done = F.one_hot(action, self.architecture.actions).to(state) * size**0.5 / 2
        outputs = self.dynamics(torch.cat([state - 0.5, done], 1))
        return _min_max_scaled(state + outputs[:, :size]), outputs[:, size:]

    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's logits, and the value's."""
        outputs, actions = self.prediction(state - 0.5), self.architecture.actions
        return outputs[:, :actions], outputs[:, actions:]


def _min_max_scaled(state: Tensor) -> Tensor:
    low, high = state.amin(1, keepdim=True), state.amax(1, keepdim=True)
    return (state - low) / (high - low).clamp(min=1e-5)


def _support(bins: int, device: torch.device) -> Tensor:
    return torch.arange(-(bins // 2), bins // 2 + 1, device=device, dtype=torch.float32)


def two_hot(values: Tensor, bins: int) -> Tensor:
    """[..., bins]: the distribution on two neighbouring whole numbers whose mean is the squashed value."""
    squashed = (values.sign() * ((values.abs() + 1).sqrt() - 1)).clamp(-(bins // 2), bins // 2)
    return (1 - (squashed[..., None] - _support(bins, values.device)).abs()).clamp(min=0)


def scalar(logits: Tensor) -> Tensor:
    """The value that logits over the support stand for. It undoes `two_hot`."""
    squashed = (logits.softmax(-1) * _support(logits.shape[-1], logits.device)).sum(-1)
    return squashed * (squashed.abs() + 2)
