"""The inner attack of adversarial training."""

import torch
from torch import Tensor

from robustbench_rl.attacks.ascent import RI_FGSM_STEP, ascend, input_gradient, limits
from robustbench_rl.attacks.losses import cross_entropy
from robustbench_rl.networks.network import Network
from robustbench_rl.training.settings import Settings


def adversarial_examples(
    network: Network,
    obs: Tensor,
    eps: Tensor | float,
    values: Tensor,
    action: Tensor,
    settings: Settings,
    generator: torch.Generator,
) -> Tensor:
    """Observations within `eps` of `obs`, found from a random start.

    They lower the expectation of `values` [B, A] under the softmax of the scores, or with
    `inner_loss = "action"` the probability of `action` [B].
    """

    def loss(scores: Tensor) -> Tensor:
        return (
            cross_entropy(scores, action) if settings.inner_loss == "action" else -(scores.softmax(1) * values).sum(1)
        )

    layers = network.decision_layers()
    noise = torch.empty_like(obs).uniform_(-1, 1, generator=generator).mul_(eps)
    if settings.inner_attack == "pgd":
        steps, step = settings.inner_steps, 2 * eps / settings.inner_steps
    else:
        steps, step = 1, RI_FGSM_STEP
    return ascend(lambda point: input_gradient(layers, loss, point), obs + noise, *limits(obs, eps), step, steps)
