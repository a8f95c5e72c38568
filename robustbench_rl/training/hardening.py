"""What a robust phase adds to a learner: the defence, the anchor to the parent and the pace of eps."""

import copy
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_rl.bounds.training import TrainingBounds
from robustbench_rl.errors import UsageError
from robustbench_rl.factories import user_code
from robustbench_rl.networks.network import ScoreNetwork
from robustbench_rl.training.defences.base import Defence, Minibatch
from robustbench_rl.training.defences.inner_attack import adversarial_examples
from robustbench_rl.training.defences.registry import DEFENCES
from robustbench_rl.training.pacing import Pacer, regret
from robustbench_rl.training.settings import Settings


class CleanPass(NamedTuple):
    """A learner's batch, after its standard loss."""

    obs: Tensor
    first_layer: Tensor | None  # its output, where bounds can start from that
    scores: Tensor
    action: Tensor
    parent_scores: Tensor | None
    attacked_obs: Tensor | None = None  # made when the steps were collected


class RobustTerms(NamedTuple):
    loss: Tensor
    anchor: Tensor | float  # already weighted
    regret: Tensor


def q_distance(q: Tensor, parent_q: Tensor) -> Tensor:
    """Between centred Q-values, so that the value of a state stays free to move."""
    difference = q - parent_q
    return (difference - difference.mean(1, keepdim=True)).square().sum(1).mean()


def policy_distance(logits: Tensor, parent_logits: Tensor) -> Tensor:
    """The KL divergence from the parent's policy."""
    return F.kl_div(logits.log_softmax(1), parent_logits.log_softmax(1), reduction="batchmean", log_target=True)


class Anchor(nn.Module):
    """A frozen copy of the parent. This is ours, not the BCL paper's."""

    hold: Tensor

    def __init__(self, network: ScoreNetwork) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.register_buffer("hold", torch.ones((), device=next(network.parameters()).device))

    def scores(self, obs: Tensor) -> Tensor:
        """Up to a constant for each row."""
        return self.network.decision_layers()(obs)

    def move_to(self, network: ScoreNetwork, loosen: bool) -> None:
        self.network.load_state_dict(network.state_dict())
        if loosen:
            self.hold /= 2


class Hardening(nn.Module):
    def __init__(
        self, network: ScoreNetwork, settings: Settings, own_defence: Defence | None, generator: torch.Generator
    ) -> None:
        super().__init__()
        self._network = lambda: network  # not a child, whose weights a checkpoint would hold twice
        self._settings, self._generator = settings, generator
        self._defence, self._is_own = own_defence or DEFENCES[settings.robust], own_defence is not None
        self.anchor = Anchor(network) if settings.anchor else None
        self.pacer = Pacer(settings) if settings.pace else None
        if settings.robust == "radial":
            _ = self._bounds  # a layer that has none is refused now, not at the first update

    def parent_scores(self, obs: Tensor) -> Tensor | None:
        return self.anchor.scores(obs) if self.anchor else None

    def attack(self, obs: Tensor, eps: Tensor | float, values: Tensor, action: Tensor) -> Tensor:
        layers = self._network().decision_layers()
        return adversarial_examples(layers, obs, eps, values, action, self._settings, self._generator)

    def q_terms(
        self, clean: CleanPass, eps: Tensor | float, td_target: Tensor, target_network: nn.Module
    ) -> RobustTerms:
        def goal(batch: Minibatch) -> tuple[Tensor, Tensor]:
            return target_network(batch.obs), batch.scores.argmax(1)

        batch = self._minibatch(clean, eps, goal)
        batch.td_target = td_target[: len(batch.obs)]
        return self._terms(clean, batch, self._defence.q_loss, q_distance, worth=lambda q: q)

    def policy_terms(self, clean: CleanPass, eps: float, surrogate: Callable[[Tensor], Tensor]) -> RobustTerms:
        """`surrogate` takes the logits of the batch's first rows."""
        batch = self._minibatch(clean, eps, lambda batch: (batch.scores.detach(), batch.action))
        batch.surrogate = surrogate
        return self._terms(clean, batch, self._defence.policy_loss, policy_distance, partial(torch.softmax, dim=1))

    def _minibatch(
        self, clean: CleanPass, eps: Tensor | float, goal: Callable[[Minibatch], tuple[Tensor, Tensor]]
    ) -> Minibatch:
        """`goal` gives the values and the action that the inner attack goes against, where there is no anchor."""
        rows = math.ceil(len(clean.obs) * self._settings.robust_share)
        obs, first_layer, scores, action, parent, attacked = (None if each is None else each[:rows] for each in clean)
        assert obs is not None
        assert scores is not None
        assert action is not None

        def attack(batch: Minibatch) -> Tensor:
            if attacked is not None:
                return attacked
            return self.attack(batch.obs, eps, *(goal(batch) if parent is None else (parent, parent.argmax(1))))

        def bound(batch: Minibatch) -> Tensor:
            return self._bounds.gaps(batch.obs, eps, first_layer)

        return Minibatch(self._network(), obs, scores, action, eps, self._generator, attack, bound, parent)

    @cached_property
    def _bounds(self) -> TrainingBounds:
        return TrainingBounds(self._network(), self._settings.bounds == "margin", self._settings.clip_box)

    def _terms(
        self,
        clean: CleanPass,
        batch: Minibatch,
        robust_loss: Callable[[Minibatch], Tensor],
        distance: Callable[[Tensor, Tensor], Tensor],
        worth: Callable[[Tensor], Tensor],
    ) -> RobustTerms:
        name = type(self._defence).__name__
        with user_code(f"The defence {name}", self._is_own):
            loss = robust_loss(batch)
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise UsageError(f"The defence {name} must return one number, as a tensor that has gradients.")
        at_stake = loss.new_zeros(())
        if self.pacer:
            with torch.no_grad(), user_code(f"The defence {name}", self._is_own):
                judge = batch.scores if batch.parent_scores is None else batch.parent_scores
                at_stake = regret(worth(judge), batch.scores.argmax(1), self._defence.reachable(batch))
        if self.anchor is None or clean.parent_scores is None:
            return RobustTerms(loss, 0.0, at_stake)
        weight = self._settings.anchor * self.anchor.hold
        return RobustTerms(loss, weight * distance(clean.scores, clean.parent_scores), at_stake)
