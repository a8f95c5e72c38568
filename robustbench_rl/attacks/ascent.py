"""Sign steps within the box, shared by the BCL attacks and adversarial training."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]  # scores [B, A] to [B]; the attacker raises it

RI_FGSM_STEP = 0.375  # on the [0, 1] scale


def limits(obs: Tensor, eps: Tensor | float) -> tuple[Tensor, Tensor]:
    """The lowest and highest value that the attacker may give each input."""
    return (obs - eps).clamp_(min=0), (obs + eps).clamp_(max=1)


def input_gradient(scores: Callable[[Tensor], Tensor], loss: Loss, obs: Tensor) -> Tensor:
    with torch.enable_grad():
        obs = obs.detach().requires_grad_()
        return torch.autograd.grad(loss(scores(obs)).sum(), obs)[0]


def ascend(
    gradient: Callable[[Tensor], Tensor], start: Tensor, low: Tensor, high: Tensor, step: Tensor | float, steps: int
) -> Tensor:
    """Take sign steps from `start`, staying between `low` and `high`. The last iterate counts."""
    point = start.clamp(low, high)
    step = step if isinstance(step, Tensor) else point.new_full((), step)
    for _ in range(steps):
        point.addcmul_(gradient(point).sign(), step).clamp_(low, high)
    return point


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """[B] in the shape that broadcasts against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))
