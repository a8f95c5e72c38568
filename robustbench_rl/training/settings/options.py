"""What `train` takes beside the settings of a learner. Imports no torch."""

from pathlib import Path
from typing import Literal

from robustbench_rl.schema import Record, UpToAThousand, bundled_files

# Of recipes and of train.json. A run that was started in format 1 lacks the defaults in hardening_presets.py.
TRAIN_FORMAT = 2


class Reporting(Record):
    """What `train` and `curriculum` share. It changes no weights."""

    final_attack: bool = True
    """End by playing the hardened model under the standard attack. Without that, no robustness is claimed."""
    tensorboard: bool = False
    """Also write each learning curve for TensorBoard."""


class TrainingMachine(Reporting):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    threads: UpToAThousand | None = None
    """CPU threads (default: every core for nature and impala; else few, and the other cores step Atari games)."""
    precision: Literal["auto", "fp32"] = "auto"
    """With auto, plain training of nature and impala updates in bfloat16 on a CPU that has it."""


def training_recipes() -> dict[str, Path]:
    return bundled_files("recipes", "train")
