"""The penalty on an error in a Q-value, which DQN and adversarial training share."""

import torch
from torch import Tensor


def penalty(error: Tensor) -> Tensor:
    """Squared for small errors, absolute for large ones."""
    return torch.minimum(error.square(), error.abs())
