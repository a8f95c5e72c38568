"""How an agent that has several ways to act does so. Imports no torch."""

from typing import Annotated, Literal

from pydantic import Field

from robustbench_rl.networks.architecture import MAX_SIMULATIONS
from robustbench_rl.schema import Record


class ActOptions(Record):
    search: Literal["mcts", "naive", "direct"] = "mcts"
    """MuZero: a tree search, every sequence of three actions, or the policy head alone."""
    simulations: Annotated[int, Field(ge=1, le=MAX_SIMULATIONS)] | None = None
    """MuZero: simulations in each tree search (default: as in training)."""
    quantiles: Literal["even", "sampled"] = "even"
    """IQN: average 32 evenly spaced quantiles, or 32 drawn anew at each step."""
