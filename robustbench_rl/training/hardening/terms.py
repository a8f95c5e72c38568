"""What a robust phase adds to a learner: the defence, the anchor to the parent and the pace of eps."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robustbench_rl.attacks.base import Attack
from robustbench_rl.attacks.registry import step_attack
from robustbench_rl.bounds.backends import TrainingBounds
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.networks.network import ScoreNetwork
from robustbench_rl.seeds import derive
from robustbench_rl.spaces.base import ActionSpace, Distribution
from robustbench_rl.specs.catalogue import DEFENCES, worst_case_from
from robustbench_rl.specs.training import Settings
from robustbench_rl.threats.base import Threat
from robustbench_rl.threats.delay import Delay
from robustbench_rl.threats.l2 import L2
from robustbench_rl.threats.linf import Linf
from robustbench_rl.training.defences.adversarial import adversarial_examples, raising
from robustbench_rl.training.defences.base import Defence, Minibatch, PlayedStep, Trainee
from robustbench_rl.training.defences.user import DefenceNetworks
from robustbench_rl.training.hardening.anchor import Anchor, q_distance
from robustbench_rl.training.hardening.pacing import Pacer, regret
from robustbench_rl.user_code.generators import GlobalGenerators
from robustbench_rl.user_code.imports import user_code

_MOST_SHIFT = 1.0  # since regret is a share


class CleanPass(NamedTuple):
    """A learner's batch, after its standard loss."""

    obs: Tensor
    first_layer: Tensor | None  # its output, where bounds can start from that
    scores: Tensor
    action: Tensor
    parent_scores: Tensor | None
    attacked_obs: Tensor | None = None  # made when the steps were collected
    outcome: Callable[[], tuple[Tensor, Tensor, Tensor]] | None = None


class RobustTerms(NamedTuple):
    loss: Tensor
    anchor: Tensor | float  # already weighted
    regret: Tensor


class Hardening(nn.Module):
    def __init__(
        self,
        network: ScoreNetwork,
        threat: Threat,
        space: ActionSpace,
        settings: Settings,
        user_defence: Defence | None,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self._network = lambda: network  # not a child, whose weights a checkpoint would hold twice
        self._threat, self._space, self._settings, self._generator = threat, space, settings, generator
        self.defence: Defence = user_defence or DEFENCES[settings.robust].make(settings)
        self._is_users = user_defence is not None
        with GlobalGenerators(derive(settings.seed, "defence")).in_use():
            self.defence._prepare(Trainee(network, space, settings, generator))
        weighs_in = settings.kappa < 1 or settings.kappa_end is not None or settings.anchor or settings.pace
        self.has_terms = bool(weighs_in or self._is_users or self.defence._learns_in_loss)
        # A delay cannot be made again from a stored observation, nor can a learning adversary's answer.
        self.learns_from_shown = isinstance(threat, Delay) or self.defence._needs_shown
        self.defence_networks = DefenceNetworks(self.defence).to(generator.device)
        self._looked_for_late_networks = not self._is_users
        self.anchor = Anchor(network, settings.gap_scale) if settings.anchor else None
        self.pacer = Pacer(settings) if settings.pace else None
        if worst_case_from(settings.robust) == "bounds":
            _ = self._bounds  # a layer that has none is refused now, not at the first update
        self._obs_shape = network.architecture.obs_shape
        stores_attacks = getattr(settings, "perturb_once", False) and worst_case_from(settings.robust) == "attack"
        self._stored_scores = network.architecture.actions if self.anchor else 0
        self._stored_obs = math.prod(self._obs_shape) if stores_attacks else 0

    def attack_in_play(self) -> tuple[Attack | None, float]:
        """What attacks the games, and the share of them that it meets."""
        defence, settings = self.defence, self._settings
        attack, share = (
            (defence.attack, defence.attacked_share)
            if defence.attack
            else (settings.play_attack, settings.attacked_share)
        )
        if not share:
            if type(self._threat).action is not Threat.action:
                raise UsageError(
                    "A threat to the actions can only be met in play. Give --attacked-share and --play-attack random."
                )
            return None, 0
        attack = step_attack(attack) if isinstance(attack, str) else attack
        if not isinstance(attack, Attack) or self._space.name not in attack.spaces:
            raise UsageError(
                f"Games in training need an Attack on single steps, for {self._space.name} actions, such as pgd."
            )
        if not attack._works_under(self._threat, self._space.name):
            raise UsageError(
                f"That attack does not work under the threat {settings.threat}. Pass --play-attack random."
            )
        return attack, share

    def after_step(self, step: Callable[[], PlayedStep]) -> None:
        if self.defence.watches_play:
            with torch.enable_grad(), self._as_user_code():
                self.defence.after_step(PlayedStep(*map(self._copy_for_defence, step())))

    @property
    def extras_size(self) -> int:
        return self._stored_scores + self._stored_obs

    def extras(self, obs: Tensor, action: Tensor, radius: float, target_network: nn.Module) -> NDArray[np.float32]:
        """What a replay buffer keeps with each step: the anchor's scores, and with perturb_once the attacked frame."""
        parts = [obs.new_zeros(len(obs), 0)]
        if self.anchor:
            parts.append(self.anchor.scores(obs))
        if self._stored_obs:
            parts.append(self._attack(obs, radius, target_network(obs), action).flatten(1))
        return torch.cat(parts, 1).cpu().numpy()

    def unpack_extras(self, extras: Tensor) -> tuple[Tensor | None, Tensor | None]:
        scores, attacked = extras.split([self._stored_scores, self._stored_obs], 1)
        frames = attacked.reshape(-1, *self._obs_shape) if self._stored_obs else None
        return scores if self._stored_scores else None, frames

    def _attack(self, obs: Tensor, radius: float, values: Tensor, action: Tensor) -> Tensor:
        scores = self._network().decision_scores
        return adversarial_examples(
            scores, self._threat, self._space, obs, radius, values, action, self._settings, self._generator
        )

    def q_terms(self, clean: CleanPass, radius: float, td_target: Tensor, target_network: nn.Module) -> RobustTerms:
        def goal(batch: Minibatch) -> tuple[Tensor, Tensor]:
            return target_network(batch.obs), batch.scores.argmax(1)

        batch = self._minibatch(clean, radius, goal)
        batch.td_target = self._copy_for_defence(td_target[: len(batch.obs)])
        return self._terms(clean, batch, self.defence.q_loss, q_distance, partial(self._regret, worth=lambda q: q))

    def policy_terms(
        self, clean: CleanPass, radius: float, surrogate: Callable[[Tensor], Tensor], policy: Distribution
    ) -> RobustTerms:
        """`surrogate` takes the scores of the batch's first rows."""
        batch = self._minibatch(clean, radius, lambda batch: (batch.scores.detach(), batch.action))
        batch.surrogate, batch.std = surrogate, None if policy.std is None else self._copy_for_defence(policy.std)
        by_space: dict[str, tuple[Callable[[Minibatch], Tensor], ...]] = {
            "discrete": (self.defence.policy_loss, partial(self._regret, worth=partial(torch.softmax, dim=1))),
            "box": (self.defence.gaussian_loss, self._shift),
        }
        loss, at_stake = by_space[self._space.name]
        return self._terms(clean, batch, loss, policy.divergence, at_stake)

    def _regret(self, batch: Minibatch, worth: Callable[[Tensor], Tensor]) -> Tensor:
        judge = batch.scores if batch.parent_scores is None else batch.parent_scores
        return regret(worth(judge), batch.scores.argmax(1), self.defence.reachable(batch))

    def _shift(self, batch: Minibatch) -> Tensor:
        """What stands for regret in a box: how far an attacker can move the action."""
        return (self.defence.farthest(batch) - batch.scores).abs().amax(1).clamp(max=_MOST_SHIFT).mean()

    def _minibatch(
        self, clean: CleanPass, radius: float, goal: Callable[[Minibatch], tuple[Tensor, Tensor]]
    ) -> Minibatch:
        """`goal` gives the values and the action that the inner attack goes against, where there is no anchor."""
        rows = math.ceil(len(clean.obs) * self._settings.robust_share)
        obs, first_layer, scores, action, parent, attacked = (
            None if each is None else self._copy_for_defence(each[:rows]) for each in clean[:-1]
        )
        assert obs is not None
        assert scores is not None
        assert action is not None

        def attack(batch: Minibatch) -> Tensor:
            if attacked is not None:
                return attacked
            if parent is None:
                return self._attack(batch.obs, radius, *goal(batch))
            return self._attack(batch.obs, radius, parent, self._space.mode(parent))

        def bound(batch: Minibatch) -> Tensor:
            return self._bounds.gaps(batch.obs, radius, first_layer)

        batch = Minibatch(self._network(), obs, action, radius, self._generator, lambda: scores, bound, attack, parent)
        batch._outcome = clean.outcome
        batch._bounds, batch._log_std = lambda: self._bounds, getattr(self._network(), "log_std", None)
        batch._bound_scores = lambda batch: self._score_bounds(batch, first_layer)
        rest = self._network().decision_scores, self._threat, obs, radius, self._settings, self._generator
        batch._search = lambda loss: raising(loss, *rest)
        return batch

    def _score_bounds(self, batch: Minibatch, first_layer: Tensor | None) -> tuple[Tensor, Tensor]:
        lower, upper = self._bounds.scores(batch.obs, batch.eps, first_layer)
        if self._network().architecture.head != "dueling":
            return lower, upper
        shared = batch.scores - self._network().decision_scores(batch.obs)
        return lower + shared, upper + shared

    def _copy_for_defence(self, values: Tensor) -> Tensor:
        """A user's defence gets copies, so that it cannot change ours."""
        return values.clone() if self._is_users else values

    def _as_user_code(self) -> AbstractContextManager[None]:
        return user_code(f"The defence {type(self.defence).__name__}") if self._is_users else nullcontext()

    @cached_property
    def _bounds(self) -> TrainingBounds:
        if not isinstance(self._threat, Linf | L2):
            raise UnsupportedError(f"Bounds cover only the threats linf and l2, and not {self._settings.threat}.")
        return TrainingBounds(self._network(), self._threat, self._settings.bounds == "margin", self._settings.clip_box)

    def _terms(
        self,
        clean: CleanPass,
        batch: Minibatch,
        robust_loss: Callable[[Minibatch], Tensor],
        distance: Callable[[Tensor, Tensor], Tensor],
        regret_of: Callable[[Minibatch], Tensor],
    ) -> RobustTerms:
        name = type(self.defence).__name__
        with self._as_user_code():
            loss = robust_loss(batch)
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise UsageError(f"The defence {name} must return one number, as a tensor that has gradients.")
        if not self._looked_for_late_networks:
            self._looked_for_late_networks = True
            if len(DefenceNetworks(self.defence).learnt_parameters()) > len(self.defence_networks.learnt_parameters()):
                raise UsageError(
                    f"The defence {name} makes a network in its loss, too late to be trained. Make it in __init__."
                )
        at_stake = loss.new_zeros(())
        if self.pacer:
            with torch.no_grad(), self._as_user_code():
                at_stake = regret_of(batch)
        if self.anchor is None or clean.parent_scores is None:
            return RobustTerms(loss, 0.0, at_stake)
        if self.pacer:
            loss = self.pacer.softened(loss, at_stake)
        weight = self._settings.anchor * self.anchor.hold
        return RobustTerms(loss, weight * distance(clean.scores, clean.parent_scores), at_stake)
