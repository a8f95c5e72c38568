"""The meaning that the BCL repository's training scripts give to flags taken together."""

import logging
from pathlib import Path

from robustbench_rl.cli.aliases import on_procgen
from robustbench_rl.cli.flags import Arguments
from robustbench_rl.eps import as_typed, parse_eps
from robustbench_rl.errors import UsageError
from robustbench_rl.threat_model import PIXEL_MAX
from robustbench_rl.training.manifest import stored_format

log = logging.getLogger(__name__)

_THEIR_STEPS, _THEIR_BATCH = 4_500_000, 128


def complete(arguments: Arguments, used: set[str]) -> None:
    """`used` are the flags that are theirs alone, which `aliases.translate` has renamed."""
    if not used:
        return
    _set_eps(arguments)
    _set_folder(arguments)
    if stored_format(arguments.get("out")) != 1:  # such a run began with our meanings
        _reread_shared_names(arguments, used)
    _set_schedules(arguments, used)
    if str(arguments.get("levels")) == "0":
        raise UsageError("--num-levels 0 would train on the levels that evaluation plays. Use --levels 100000.")
    if "robust" in arguments:
        log.info("Settings that you left out take our defaults, not the authors'. The paper-* recipes have theirs.")


def _set_eps(arguments: Arguments) -> None:
    """They give a phase as a start and an increment."""
    if arguments.pop("loss_fn", None):  # only their RADIAL script has it
        arguments["robust"] = "radial"
    increment = arguments.pop("increment", None)
    if increment is not None and "eps" in arguments:
        raise UsageError("--eps and the increment both set where the ramp ends. Give only one.")
    if "eps" not in arguments and (increment is not None or arguments.keys() & {"eps_start", "robust"}):
        # They write 1/255 as 3.92e-3.
        step = 1 if increment is None else round(increment * PIXEL_MAX, 2)
        arguments["eps"] = parse_eps(arguments.get("eps_start", 0)) + step
        if arguments["eps"] < 1:
            arguments["eps"] = as_typed(arguments["eps"], None)
        arguments.setdefault("robust", "at")


def _set_folder(arguments: Arguments) -> None:
    models, logs, name = (arguments.pop(key, None) for key in ("model_folder", "log_folder", "run_name"))
    if "out" in arguments and (models or logs or name):
        raise UsageError("--out and their flags for folders both say where to keep the run. Give only one.")
    if name is None and "from" in arguments:
        name = f"{Path(arguments['from']).stem}-eps{str(arguments.get('eps', 0)).removesuffix('/255')}"
    if name or models or logs:
        arguments.setdefault("out", Path(models or logs or "runs", name or "run"))


def _reread_shared_names(arguments: Arguments, used: set[str]) -> None:
    """Flags that we have too, with another meaning."""
    procgen = on_procgen(arguments) or "--model-file" in used
    if procgen and "max_steps" in arguments and "steps" not in arguments and "--max-episode-length" not in used:
        arguments["steps"] = arguments.pop("max_steps")
        log.warning("Beside the authors' flags, --max-steps is the length of training, as in their Procgen script.")
    if "kappa_end" in arguments and not arguments.keys() & {"kappa", "linear_kappa"}:
        arguments["kappa"] = arguments.pop("kappa_end")
        log.warning("Beside the authors' flags, --kappa-end without --linear-kappa is a constant kappa, as for them.")


def _set_schedules(arguments: Arguments, used: set[str]) -> None:
    if "--exp-epsilon-decay" in used:
        arguments.setdefault("explore_start", 1.0)
    try:
        if (samples := arguments.pop("samples_per_step", None)) is not None:
            arguments["train_every"] = int(arguments.setdefault("batch_size", _THEIR_BATCH)) / samples
        if (ramp_steps := arguments.pop("ramp_steps", None)) is not None:
            share = min(ramp_steps / int(arguments.setdefault("steps", _THEIR_STEPS)), 1)
            arguments.update({"ramp_start": 0, "ramp_end": share, "kappa_share": share} | arguments)
    except (ValueError, ZeroDivisionError):
        raise UsageError(
            "--batch-size, --updates-per-frame and --total-frames must be whole numbers above 0."
        ) from None
    if arguments.pop("linear_kappa", False):
        first, last = arguments.setdefault("kappa", 1.0), arguments.setdefault("kappa_end", 0.5)
        log.warning(f"With --linear-kappa, kappa moves from {first} to {last}.")
