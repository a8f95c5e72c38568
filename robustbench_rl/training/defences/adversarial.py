"""Adversarial training and its inner attack, as in BCL (Wu and Vorobeychik, 2022)."""

from collections.abc import Callable

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.pgd import RI_FGSM_STEP, pgd
from robustbench_rl.attacks.victim import input_gradient
from robustbench_rl.play.loop import disturbed
from robustbench_rl.spaces.base import ActionSpace, Loss
from robustbench_rl.spaces.losses import gaussian_divergence
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.base import Norm, Threat, per_row
from robustbench_rl.threats.corruptions import Corruption
from robustbench_rl.threats.linf import Linf
from robustbench_rl.training.defences.base import Defence, Minibatch
from robustbench_rl.training.defences.losses import penalty, policy_hinge, q_hinge


class Adversarial(Defence):
    """With an anchor, the attacked scores must keep the parent's action ahead. Without one, the paper's losses."""

    def q_loss(self, batch: Minibatch) -> Tensor:
        if batch.parent_scores is not None:
            return q_hinge(batch.parent_scores, *_overlap(batch.attacked_scores, batch.parent_scores))
        assert batch.td_target is not None
        # The TD target for the action taken, and the clean Q-values elsewhere.
        targets = batch.scores.scatter(1, batch.action[:, None], batch.td_target[:, None])
        return penalty(batch.attacked_scores - targets).sum(1).mean()

    def policy_loss(self, batch: Minibatch) -> Tensor:
        if batch.parent_scores is not None:
            return policy_hinge(batch.parent_scores, *_overlap(batch.attacked_scores, batch.parent_scores))
        assert batch.surrogate is not None
        first, second = mix(batch.attacked_scores, batch.scores, batch.action)
        return -torch.minimum(batch.surrogate(first), batch.surrogate(second)).mean()

    def gaussian_loss(self, batch: Minibatch) -> Tensor:
        assert batch.std is not None
        if batch.parent_scores is not None:
            return gaussian_divergence(batch.attacked_scores, batch.parent_scores, batch.std)
        assert batch.surrogate is not None
        # The attack makes the action less likely. Its mirror image stands for one that makes it more so.
        away, towards = batch.attacked_scores, 2 * batch.scores - batch.attacked_scores
        return -torch.minimum(batch.surrogate(away), batch.surrogate(towards)).mean()


def _overlap(attacked: Tensor, parent_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each attacked score's lead over that of the parent's action, and that action."""
    action = parent_scores.argmax(1)
    return attacked - attacked.gather(1, action[:, None]), action


def mix(first: Tensor, second: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The taken action's logit from `first` with the others from `second`, and the reverse."""
    taken = torch.zeros_like(first, dtype=torch.bool).scatter(1, action[:, None], True)
    return torch.where(taken, first, second), torch.where(taken, second, first)


def adversarial_examples(
    scores: Callable[[Tensor], Tensor],
    threat: Threat,
    space: ActionSpace,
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
        if settings.inner_loss == "action" or not space.choices:
            return space.loss_against(action)(attacked)
        return -(attacked.softmax(1) * (values if settings.inner_loss == "value" else attacked)).sum(1)

    return raising(loss, scores, threat, obs, radius, settings, generator)


def raising(
    loss: Loss,
    scores: Callable[[Tensor], Tensor],
    threat: Threat,
    obs: Tensor,
    radius: float,
    settings: Settings,
    generator: torch.Generator,
) -> Tensor:
    """The inner attack: observations within the threat at which `loss` of the scores is high."""
    if isinstance(threat, Corruption):
        return _worst_corrupted(lambda shown: loss(scores(shown)), threat, obs, radius, settings.inner_steps, generator)
    if threat.disturbs:
        first = int(torch.randint(2**62, (), generator=generator, device=generator.device))
        eps = obs.new_full((len(obs),), radius * threat.obs_range.eps_per_unit)
        return disturbed(threat, obs, eps, Draws.keyed([(first, row) for row in range(len(obs))], obs.device))
    if not isinstance(threat, Norm):  # it is met only in play
        return obs
    ball, start = threat.ball(obs, radius), obs
    if settings.inner_start == "random":
        start = ball.sample(torch.empty_like(obs).uniform_(generator=generator))
    if settings.inner_attack == "pgd":
        steps, step_size = settings.inner_steps, 2 * radius / settings.inner_steps
    else:
        steps, step_size = 1, RI_FGSM_STEP if isinstance(threat, Linf) else 2 * radius
    return pgd(lambda point: input_gradient(scores, loss, point), ball, start, step_size, steps)


@torch.no_grad()
def _worst_corrupted(
    loss: Callable[[Tensor], Tensor],
    threat: Corruption,
    obs: Tensor,
    radius: float,
    tries: int,
    generator: torch.Generator,
) -> Tensor:
    """The worst of a few random settings for each row (Engstrom et al., 2019)."""
    listed = obs.new_tensor(threat.settings(radius))
    drawn = torch.randint(len(listed), (tries, len(obs)), generator=generator, device=obs.device)
    tried = torch.stack([threat.corrupted(obs, listed[places], radius) for places in drawn])
    worst = torch.stack(list(map(loss, tried))).argmax(0)
    return tried.take_along_dim(per_row(worst, obs)[None], 0)[0]
