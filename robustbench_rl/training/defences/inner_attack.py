"""The inner attack of adversarial training."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustbench_rl.attacks.losses import input_gradient, log_odds_against, squared_distance
from robustbench_rl.attacks.pgd import RI_FGSM_STEP, pgd
from robustbench_rl.threat_model import ThreatModel
from robustbench_rl.training.settings.shared import Settings


def adversarial_examples(
    scores: Callable[[Tensor], Tensor],
    threat: ThreatModel,
    obs: Tensor,
    radius: float,
    values: Tensor,
    action: Tensor,
    settings: Settings,
    generator: torch.Generator,
) -> Tensor:
    """Observations within `radius` of `obs` that lower what `settings.inner_loss` names.

    `action`: the probability of `action` [B]. `value`: the expectation of `values` [B, A] under the softmax of the
    attacked scores. `own-value`: that of the attacked scores themselves. A box `action` [B, A] has only the first.
    """

    def loss(attacked: Tensor) -> Tensor:
        if action.is_floating_point():
            return squared_distance(attacked, action)
        if settings.inner_loss == "action":
            return log_odds_against(attacked, action)
        return -(attacked.softmax(1) * (values if settings.inner_loss == "value" else attacked)).sum(1)

    ball, start = threat.ball(obs, radius), obs
    if settings.inner_start == "random":
        start = ball.sample(torch.empty_like(obs).uniform_(generator=generator))
    if settings.inner_attack == "pgd":
        steps, step_size = settings.inner_steps, 2 * radius / settings.inner_steps
    else:
        steps, step_size = 1, RI_FGSM_STEP
    return pgd(lambda point: input_gradient(scores, loss, point), ball, start, step_size, steps)
