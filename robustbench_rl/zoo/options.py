"""What users can say about how to load a model. Imports no torch."""

from pathlib import Path

from robustbench_rl.envs.base import Preprocessing
from robustbench_rl.schema import Record


class LoadOptions(Record):
    env: str | None = None
    """The game: PongNoFrameskip-v4, ALE/Pong-v5, procgen:fruitbot, Catch or a Gymnasium id. A card supplies it."""
    preprocessing: Preprocessing | None = None
    """Atari frames for your own policy (default: standard) or a new network (default: bcl)."""
    obs_low: tuple[float, ...] | None = None
    """Vector observations: the value that maps to 0, or one for each entry."""
    obs_high: tuple[float, ...] | None = None
    """Vector observations: the value that maps to 1, or one for each entry."""
    checkpoints: Path | None = None
    """A folder that holds the published checkpoints, to use in place of downloads."""
