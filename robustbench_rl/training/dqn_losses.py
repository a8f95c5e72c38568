"""DQN's standard loss."""

import torch
from torch import Tensor


def penalty(error: Tensor) -> Tensor:
    """Squared for small errors, absolute for large ones."""
    return torch.minimum(error.square(), error.abs())


def td_loss(q: Tensor, action: Tensor, td_target: Tensor) -> Tensor:
    return penalty(q.gather(1, action[:, None]).squeeze(1) - td_target).mean()
