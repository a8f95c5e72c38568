"""The seam between learners and robust losses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_rl.attacks.base import Attack
from robustbench_rl.bounds.backends import TrainingBounds
from robustbench_rl.networks.network import ScoreNetwork
from robustbench_rl.spaces.base import ActionSpace, Loss
from robustbench_rl.specs.training import Settings


@dataclass
class Minibatch:
    """What a defence may know and ask, for B steps of play."""

    network: Callable[[Tensor], Tensor]
    """The network in training: observations to scores [B, A]."""
    obs: Tensor
    """[B, ...]; in [0, 1] unless eps has another unit."""
    action: Tensor
    """[B], the action that was taken. [B, A] if `std` is given."""
    eps: float
    """Where the ramp stands, on the scale of `obs`."""
    generator: torch.Generator
    """The source of all random numbers, so that a seed repeats a run."""
    _scores: Callable[[], Tensor]
    _bound: Callable[["Minibatch"], Tensor]
    _attack: Callable[["Minibatch"], Tensor] | None = None
    parent_scores: Tensor | None = None
    """[B, A], the frozen parent's scores. None without an anchor."""
    td_target: Tensor | None = None
    """[B], in Q-learning: the target for the Q-value of `action`."""
    surrogate: Callable[[Tensor], Tensor] | None = None
    """In PPO: the clipped surrogate [B] that some scores [B, A] would earn. Higher is better."""
    std: Tensor | None = None
    """With box actions: [A], the deviation of the Gaussian policy. Scores are then its mean."""
    _outcome: Callable[[], tuple[Tensor, Tensor, Tensor]] | None = None
    _bound_scores: Callable[["Minibatch"], tuple[Tensor, Tensor]] | None = None
    _search: Callable[[Loss], Tensor] | None = None
    _bounds: Callable[[], TrainingBounds] | None = None
    _log_std: Tensor | None = None  # with its gradient

    @cached_property
    def scores(self) -> Tensor:
        """[B, A], the Q-values or logits on `obs`, with their gradients."""
        return self._scores()

    @cached_property
    def outcome(self) -> "Outcome":
        """What each action led to. In Q-learning that covers `n_step` steps, and in PPO one."""
        assert self._outcome
        return Outcome(*(values[: len(self.obs)].clone() for values in self._outcome()))

    @cached_property
    def attacked_scores(self) -> Tensor:
        """[B, A], with gradients: the scores under the attack that the `inner_*` settings describe."""
        assert self._attack
        return self.network(self._attack(self))

    def scores_that_raise(self, loss: Loss) -> Tensor:
        """[B, A], with gradients: the scores where the inner attack has raised `loss`, which maps scores to [B]."""
        assert self._search
        return self.network(self._search(loss))

    @cached_property
    def gap_bounds(self) -> Tensor:
        """[B, A, A], with gradients: the most that score[i] - score[j] can be within `eps` of `obs`."""
        return self._bound(self)

    @cached_property
    def score_bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the most [B, A] that each score can be within `eps`, with gradients.

        A dueling network's value stream is taken as it is on `obs`, since it changes no action.
        """
        assert self._bound_scores
        return self._bound_scores(self)


class Outcome(NamedTuple):
    reward: Tensor  # [B], scaled as the learner sees it
    discount: Tensor  # [B]: the weight of the value of `next_obs`; 0 where the return ends
    next_obs: Tensor


class PlayedStep(NamedTuple):
    """One step of every game in training. Each has a row for each game."""

    obs: Tensor
    shown: Tensor  # what the agent saw in its place
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    ended: Tensor  # whether the game starts again


class Trainee(NamedTuple):
    """What a defence of ours needs to know to make networks of its own."""

    network: ScoreNetwork
    space: ActionSpace
    settings: Settings
    generator: torch.Generator


class Defence:
    """A robust loss. Training lowers kappa x the standard loss + (1 - kappa) x this one.

    Define `loss` to serve every learner, or `q_loss` for DQN and IQN and `policy_loss` for PPO and RND-PPO.
    """

    attack: Attack | str | None = None
    """If given, games are played under this attack, in place of the `play_attack` setting."""
    attacked_share: float = 1.0
    """The share of the games that `attack` meets."""
    _learns_in_loss = False  # whether its loss must be computed even where it has no weight
    _needs_shown = False  # whether Q-learning must store the attacked observations, in place of the true ones

    @cached_property
    def rollouts(self) -> dict[str, Tensor]:
        """Tensors in which the defence may keep play that it wants to remember. Checkpoints include them."""
        return {}

    def _prepare(self, trainee: Trainee) -> None:
        """Called once, before training."""

    def _next_scores(self, next_obs: Tensor, q: Tensor) -> Tensor:
        """Q-learning bootstraps from the action for which these are highest."""
        return q

    def _advantage(self, obs: Tensor, action: Tensor, advantage: Tensor, progress: float) -> Tensor:
        """What PPO takes in place of the standardised advantages [B]."""
        return advantage

    def after_step(self, step: PlayedStep) -> None:
        """Optional: called after each step of the games."""

    @property
    def watches_play(self) -> bool:
        return type(self).after_step is not Defence.after_step

    def loss(self, batch: Minibatch) -> Tensor:
        """The robust loss, as one number to lower."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch)")

    def q_loss(self, batch: Minibatch) -> Tensor:
        return self.loss(batch)

    def policy_loss(self, batch: Minibatch) -> Tensor:
        return self.loss(batch)

    def gaussian_loss(self, batch: Minibatch) -> Tensor:
        """The loss for PPO with box actions. By default it is `policy_loss`."""
        return self.policy_loss(batch)

    def farthest(self, batch: Minibatch) -> Tensor:
        """With box actions: [B, A], the mean that an attacker can cause. eps rises only while that is near."""
        return batch.attacked_scores

    def reachable(self, batch: Minibatch) -> Tensor:
        """[B, A], True for the actions that an attacker can cause. eps rises only while those cost little."""
        return F.one_hot(batch.attacked_scores.argmax(1), batch.scores.shape[1]).bool()
