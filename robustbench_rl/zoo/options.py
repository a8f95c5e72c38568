"""What users can say about how to load a model. Imports no torch."""

from pathlib import Path

from robustbench_rl.envs.base import FrameCount, Preprocessing
from robustbench_rl.schema import Record


class LoadOptions(Record):
    env: str | None = None
    """The game: PongNoFrameskip-v4, ALE/Pong-v5, procgen:fruitbot, Catch, PushBlock or a Gymnasium id."""
    preprocessing: Preprocessing | None = None
    """Atari frames for your own policy (default: standard) or a new network (default: bcl)."""
    frames: FrameCount | None = None
    """Atari: how many of those frames are stacked (default: 1 for bcl and v1, else 4)."""
    obs_low: tuple[float, ...] | None = None
    """Vector observations: the value that maps to 0, or one for each entry."""
    obs_high: tuple[float, ...] | None = None
    """Vector observations: the value that maps to 1, or one for each entry."""
    checkpoints: Path | None = None
    """A folder that holds the published checkpoints, to use in place of downloads."""
