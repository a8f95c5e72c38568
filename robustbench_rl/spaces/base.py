"""What the evaluator, the attacks and the learners may ask about a kind of action."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Generator, Tensor

Action = Any  # hashable: a whole number, or a tuple of floats
Loss = Callable[["Tensor"], "Tensor"]  # from scores [B, A] to one value a row, which an attack raises
SPACES = ("discrete", "box")


class Distribution(ABC):
    """How a stochastic policy draws its actions from its scores."""

    std: Tensor | None = None  # [A], of a Gaussian

    @abstractmethod
    def sample(self, scores: Tensor, generator: Generator) -> Tensor: ...

    @abstractmethod
    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self, scores: Tensor) -> Tensor:
        """The mean entropy over the rows."""

    @abstractmethod
    def divergence(self, scores: Tensor, reference: Tensor) -> Tensor:
        """The mean KL divergence from the policy with the scores `reference`."""


class ActionSpace(ABC):
    """Tensors have a row for each episode."""

    name: ClassVar[str]  # one of SPACES. Attacks, suites and presets use it to say what they are for.
    choices: Sequence[int] = ()  # every action, if they can be listed
    bounds: tuple[Sequence[float], Sequence[float]] = (), ()  # the lowest and highest value of each entry of a vector
    winning_margin: ClassVar[float]  # a search may stop once its `margin` is above this
    steering_steps: ClassVar[int]  # gradient steps that it usually takes to lower `loss_towards`

    def mode(self, scores: Tensor) -> Tensor:
        """The likeliest actions, before any clipping."""
        return self.greedy(scores)

    def straight_through(self, scores: Tensor) -> Tensor:
        """The actions, with the gradient of the scores, so that a search can leave a bound that clips them."""
        return self.greedy(scores.detach()) + (scores - scores.detach())

    def clipped(self, actions: NDArray[Any]) -> NDArray[Any]:
        return actions

    @abstractmethod
    def greedy(self, scores: Tensor) -> Tensor:
        """The actions of a policy that has no `act` of its own."""

    @abstractmethod
    def checked(self, action: Tensor, rows: int, who: str) -> Tensor:
        """The actions that a user's code returned, or an error that says what is wrong with them."""

    @abstractmethod
    def differ(self, first: Tensor, second: Tensor) -> Tensor:
        """[B]: whether going from one action to the other counts as a flip."""

    @abstractmethod
    def regret(self, clean_scores: Tensor, clean_action: Tensor, action: Tensor) -> Tensor:
        """[B]: how much worse `action` is than `clean_action`, as far as the agent's own output tells."""

    @abstractmethod
    def changed(self, action: Tensor, setting: Tensor, share: float) -> Tensor:
        """The actions after an attacker's `setting` [B, A], whose values are from -1 to 1. Zeros change nothing."""

    @abstractmethod
    def setting_towards(self, direction: Tensor) -> Tensor:
        """The setting that moves an action farthest in `direction` [B, A]."""

    @abstractmethod
    def for_game(self, action: Tensor) -> list[Action]: ...

    @abstractmethod
    def random(self, rng: np.random.Generator) -> Action: ...

    @abstractmethod
    def constants(self) -> list[Action]:
        """The actions that a blind player may hold for a whole episode."""

    @abstractmethod
    def to_bytes(self, actions: Sequence[Action]) -> bytes:
        """The actions as bytes that are the same on every machine."""

    @abstractmethod
    def as_bars(self, action: Action) -> NDArray[np.float64]:
        """Values from -1 to 1, for a picture."""

    @abstractmethod
    def distribution(self, log_std: Tensor | None) -> Distribution: ...

    @abstractmethod
    def loss_against(self, action: Tensor) -> Loss:
        """Rises as a stochastic policy becomes less likely to take `action`."""

    def attack_loss(self, clean_scores: Tensor) -> Loss:
        """Rises as the action that is taken moves away from the clean one."""
        return self.loss_against(self.greedy(clean_scores))

    def divergence_loss(self, clean_scores: Tensor) -> Loss:
        """Rises as the whole policy moves away from the clean one."""
        return self.attack_loss(clean_scores)

    @abstractmethod
    def loss_towards(self, direction: Tensor, effects: Tensor) -> Loss:
        """Rises as the action moves in `direction` [B, A]. `effects` is as in `Victim.effects`."""

    @abstractmethod
    def goal(self, clean_action: Tensor, effects: Tensor) -> Tensor:
        """[B, A]: what `margin` needs to know of the clean action."""

    @abstractmethod
    def margin(self, scores: Tensor, goal: Tensor) -> Tensor:
        """[B]: how far these scores have come towards an action with another effect than the clean one's."""

    @abstractmethod
    def harm(self, scores: Tensor, clean_scores: Tensor, by_score: bool) -> Tensor:
        """[B]: ranks the results of a search's restarts. With `by_score`, a lower clean score is more harmful."""

    def most_harm(self, clean_scores: Tensor, possible: Tensor, by_score: bool) -> Tensor:
        """[B]: the `harm` that no further restart could beat."""
        return clean_scores.new_full((len(clean_scores),), np.inf)
