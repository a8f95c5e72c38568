"""The inner attack of adversarial training."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustbench_rl.attacks.ascent import RI_FGSM_STEP, ascend, input_gradient, limits
from robustbench_rl.attacks.losses import cross_entropy
from robustbench_rl.training.settings import Settings


def adversarial_examples(
    scores: Callable[[Tensor], Tensor],
    obs: Tensor,
    eps: Tensor | float,
    values: Tensor,
    action: Tensor,
    settings: Settings,
    generator: torch.Generator,
) -> Tensor:
    """Observations within `eps` of `obs` that lower what `settings.inner_loss` names.

    `action`: the probability of `action` [B]. `value`: the expectation of `values` [B, A] under the softmax of the
    attacked scores. `own-value`: that of the attacked scores themselves.
    """

    def loss(attacked: Tensor) -> Tensor:
        if settings.inner_loss == "action":
            return cross_entropy(attacked, action)
        return -(attacked.softmax(1) * (values if settings.inner_loss == "value" else attacked)).sum(1)

    start = obs
    if settings.inner_start == "random":
        start = obs + torch.empty_like(obs).uniform_(-1, 1, generator=generator).mul_(eps)
    if settings.inner_attack == "pgd":
        steps, step = settings.inner_steps, 2 * eps / settings.inner_steps
    else:
        steps, step = 1, RI_FGSM_STEP
    return ascend(lambda point: input_gradient(scores, loss, point), start, *limits(obs, eps), step, steps)
