"""Where a row stands in its episode, and what the threat has used up by then."""

from typing import NamedTuple

from torch import Tensor


class Ledger(NamedTuple):
    """What the play loop remembers of an episode, under a threat that needs it."""

    touched: int = 0  # steps at which an observation or an action was changed
    spent: float = 0.0  # the sum of the squared lengths of the changes to observations
    past: tuple[Tensor, ...] = ()  # the latest true observations, oldest first
    physics: tuple[float, float] | None = None  # the factors on a robot's masses and on its friction
    stakes: tuple[float, ...] = ()  # what a strike would have been worth at the latest steps


class TimeStep(NamedTuple):
    """The position of a row in its episode. The seed and the step determine its random draws."""

    seed: int
    step: int
    eps: float
    other_draws: int | None = None  # in a future that an attack only tries, the agent's draws come from this seed
    ledger: Ledger = Ledger()
