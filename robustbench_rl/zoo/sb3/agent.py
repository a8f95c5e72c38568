"""A Stable-Baselines3 agent as its file or its live model describes it, before it is given a game."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from robustbench_rl.zoo.importers import Imported

if TYPE_CHECKING:
    from gymnasium import spaces


@dataclass(frozen=True)
class LastSteps:
    """What a model remembers of the end of its training. It shows whether a VecNormalize stood before it."""

    on_policy: bool
    steps: int
    shown: Any  # `_last_obs`: an array with a row for each game, a dict of those, or None
    original: Any  # `_last_original_obs`


@dataclass(frozen=True)
class Sb3Agent:
    imported: Imported
    space: "spaces.Space[Any]"  # of its observations, with an image's channels first
    masked: bool = False
    last_steps: LastSteps | None = None  # a policy alone has none
    from_old_gym: bool = False  # whose games had other bounds than Gymnasium's
