"""The one gradient loop, shared by every gradient attack and by adversarial training."""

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
    step = torch.as_tensor(step, device=point.device)
    for _ in range(steps):
        point.addcmul_(gradient(point).sign(), step).clamp_(low, high)
    return point


def cross_entropy(scores: Tensor, action: Tensor) -> Tensor:
    """The log-odds against `action`, a rising function of its cross-entropy.

    The gradient points the same way as the cross-entropy's, so sign steps are the same. It does
    not round to zero when the policy is very sure of itself, as the cross-entropy's does.
    """
    chosen = action[:, None]
    others = scores.scatter(1, chosen, torch.finfo(scores.dtype).min)
    return others.logsumexp(1) - scores.gather(1, chosen).squeeze(1)
