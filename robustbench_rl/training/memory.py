"""Refusing a run whose stored steps cannot fit in this machine's memory."""

import math
import os

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.training.settings.shared import Settings


def memory_bytes() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def require_room(env: EnvSpec, settings: Settings) -> None:
    info = describe(env)
    values = math.prod(info.obs_shape)
    stored = values * ((1 if info.in_bytes else 4) + (4 if getattr(settings, "perturb_once", False) else 0))
    needs = {flags: count * stored for flags, count in settings.stored_steps().items()}
    needs["--batch-size"] = settings.batch_size * values * 4
    for flags, size in needs.items():
        if size > memory_bytes():
            raise UsageError(
                f"With this {flags}, the run needs {size / 1e9:,.1f} GB for observations, and this machine has "
                f"{memory_bytes() / 1e9:,.1f} GB. Lower it."
            )
