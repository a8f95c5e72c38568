"""Discrete actions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from robustbench_rl.errors import UsageError
from robustbench_rl.spaces.base import Action, ActionSpace, Distribution, Loss
from robustbench_rl.spaces.losses import LogOddsAgainst, margin

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Categorical(Distribution):
    """The scores are logits."""

    def sample(self, scores: Tensor, generator: Generator) -> Tensor:
        return scores.softmax(1).multinomial(1, generator=generator).squeeze(1)

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        return scores.log_softmax(1).gather(1, action[:, None]).squeeze(1)

    def entropy(self, scores: Tensor) -> Tensor:
        logs = scores.log_softmax(1)
        return -(logs.exp() * logs).sum(1).mean()

    def divergence(self, scores: Tensor, reference: Tensor) -> Tensor:
        from torch.nn.functional import kl_div

        return kl_div(scores.log_softmax(1), reference.log_softmax(1), reduction="batchmean", log_target=True)


@dataclass(frozen=True)
class Discrete(ActionSpace):
    """A policy gives one score for each action: a Q-value or a logit."""

    count: int
    name, winning_margin, steering_steps = "discrete", 0, 4

    @property
    def choices(self) -> range:  # type: ignore[override]
        return range(self.count)

    def greedy(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def checked(self, action: Tensor, rows: int, who: str) -> Tensor:
        if action.shape != (rows,) or action.is_floating_point():
            raise UsageError(f"{who} must return one whole-number action for each row.")
        if ((action < 0) | (action >= self.count)).any():
            raise UsageError(f"{who} chose an action outside 0 to {self.count - 1}.")
        return action.long()

    def differ(self, first: Tensor, second: Tensor) -> Tensor:
        return first != second

    def regret(self, clean_scores: Tensor, clean_action: Tensor, action: Tensor) -> Tensor:
        return (clean_scores.gather(1, clean_action[:, None]) - clean_scores.gather(1, action[:, None])).squeeze(1)

    def changed(self, action: Tensor, setting: Tensor, share: float) -> Tensor:
        """The action whose entry is largest takes its place."""
        return setting.argmax(1).where(setting.any(1), action)

    def setting_towards(self, direction: Tensor) -> Tensor:
        return direction.new_zeros(direction.shape).scatter_(1, direction.argmax(1, keepdim=True), 1.0)

    def for_game(self, action: Tensor) -> list[Action]:
        return action.tolist()

    def random(self, rng: np.random.Generator) -> Action:
        return int(rng.integers(self.count))

    def constants(self) -> list[Action]:
        return list(range(self.count))

    def to_bytes(self, actions: Sequence[Action]) -> bytes:
        return np.array(actions, "<i4").tobytes()

    def as_bars(self, action: Action) -> NDArray[np.float64]:
        return np.eye(self.count)[action]

    def distribution(self, log_std: Tensor | None) -> Distribution:
        return Categorical()

    def loss_against(self, action: Tensor) -> Loss:
        return LogOddsAgainst(action)

    def divergence_loss(self, clean_scores: Tensor) -> Loss:
        """The KL divergence between the two softmaxes, less a constant."""
        return lambda scores: -(clean_scores.softmax(1) * scores.log_softmax(1).nan_to_num(neginf=0)).sum(1)

    def loss_towards(self, direction: Tensor, effects: Tensor) -> Loss:
        """A direction stands for the action with its largest entry."""
        return partial(margin, wanted=effects == effects[direction.argmax(1)][:, None])

    def goal(self, clean_action: Tensor, effects: Tensor) -> Tensor:
        return effects != effects[clean_action][:, None]

    def margin(self, scores: Tensor, goal: Tensor) -> Tensor:
        return margin(scores, goal)

    def harm(self, scores: Tensor, clean_scores: Tensor, by_score: bool) -> Tensor:
        return _harm_of_each(clean_scores, by_score).gather(1, scores.argmax(1, keepdim=True)).squeeze(1)

    def most_harm(self, clean_scores: Tensor, possible: Tensor, by_score: bool) -> Tensor:
        return _harm_of_each(clean_scores, by_score).masked_fill(~possible, -np.inf).amax(1)


def _harm_of_each(clean_scores: Tensor, by_score: bool) -> Tensor:
    if by_score:
        return -clean_scores
    return clean_scores.new_ones(clean_scores.shape).scatter(1, clean_scores.argmax(1, keepdim=True), 0.0)
