"""The flags of the BCL repository's scripts: each as one of ours, as having no effect, or with what to type instead."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.eps import as_typed, parse_eps
from robustbench_rl.errors import UsageError
from robustbench_rl.spaces.observations import PIXEL_MAX

log = logging.getLogger(__name__)

_THEIR_STEPS, _THEIR_BATCH = 4_500_000, 128


class Alias(NamedTuple):
    ours: str | None  # None for a flag that changes no result
    convert: Callable[[str], Any] | None = None  # None for a flag that takes no value
    constant: Any = None
    refusal: str = ""  # what to do instead, unless its value is among `accepted`
    accepted: tuple[str, ...] = ()

    @property
    def help(self) -> str:
        if self.refusal:
            return self.refusal
        return f"Sets {self.ours.replace('_', ' ')}." if self.ours else "Changes no result here."


def _device(index: str) -> str:
    return "cpu" if index == "-1" else f"cuda:{index}"


def _procgen(name: str) -> str:
    return name if name.startswith("procgen:") else f"procgen:{name}"


_NO_EFFECT = Alias(None, str)
_WATCH = "Write a GIF with: robustbench-rl watch --model M --attack pgd --eps E"

_SHARED = {
    "--env-name": Alias("env", _procgen),
    "--gpu-id": Alias("device", _device),
    "--gpu": Alias("device", _device),
    "--max-episode-length": Alias("max_steps", str),
    "--distribution-mode": Alias("mode", str.lower, refusal="Use easy or hard.", accepted=("easy", "hard")),
    "--skip-rate": Alias(None, str, refusal="Atari games always skip 4 frames. Leave it out.", accepted=("4",)),
    "--env-config": Alias(
        None, str, refusal="The crops are built in; choose them with --preprocessing.", accepted=("config.json",)
    ),
    "--num-threads": _NO_EFFECT,
}
ALIASES = {
    "evaluate": _SHARED
    | {
        "--load-path": Alias("model", lambda path: [path]),
        "--model-file": Alias("model", lambda path: [path]),
        "--num-episodes": Alias("episodes", str),
        "--deterministic": Alias("actions", constant="greedy"),
        "--nominal": Alias("attack", constant=["none"]),
        "--standard": Alias("attack", constant=["none"]),
        "--pgd": Alias("attack", constant=["pgd"]),
        "--fgsm": Alias("attack", constant=["fgsm"]),
        "--RI_FGSM": Alias("attack", constant=["ri-fgsm"]),
        "--RI_FGSM_Multi": Alias("attack", constant=["ri-fgsm-multi"]),
        "--RI_FGSM_Multi_T": Alias("attack", constant=["ri-fgsm-multi-t"]),
        "--gwc": Alias("figure", constant=["greedy-worst-case"]),
        "--acr": Alias("figure", constant=["certification-rate"]),
        "--num-levels": Alias(
            None, str, refusal="We play new levels. For the N training levels, use --start-level 0 --episodes N."
        ),
        "--video": Alias(None, refusal=_WATCH),
        "--pgd-video": Alias(None, str, refusal=_WATCH),
        "--q-error": Alias(None, refusal="We do not measure the error of Q-values. Leave it out."),
        "--action-pert": Alias(None, refusal="We perturb observations, not actions. For noise use --attack random."),
        **dict.fromkeys(("--num-envs", "--batch-size", "--nsteps", "--gamma", "--log-dir"), _NO_EFFECT),
    },
    "train": _SHARED
    | {
        "--load-path": Alias("from", str),
        "--model-file": Alias("from", str),
        "--total-frames": Alias("steps", str),
        "--exp-name": Alias("run_name", str),
        "--save-model-dir": Alias("model_folder", str),
        "--log-dir": Alias("log_folder", str),
        "--linear-kappa": Alias("linear_kappa", constant=True),
        "--attack-epsilon-start": Alias("eps_start", str),
        "--attack-epsilon-end": Alias("increment", float),
        "--epsilon-end": Alias("increment", float),
        "--attack-epsilon-schedule": Alias("ramp_steps", int),
        "--no-smoothed": Alias("ramp", constant="linear"),
        "--exp-epsilon-end": Alias("explore_end", str),
        "--exp-epsilon-decay": Alias("explore_steps", str),
        "--replay-initial": Alias("learning_starts", str),
        "--updates-per-frame": Alias("samples_per_step", int),
        "--num-envs": Alias("envs", str),
        "--num-levels": Alias("levels", str),
        "--ent-coef": Alias("entropy_weight", str),
        "--vf-coef": Alias("value_weight", str),
        "--lam": Alias("gae_lambda", str),
        "--clip-range": Alias("clip", str),
        "--nsteps": Alias("rollout_steps", str),
        "--nepochs": Alias("epochs", str),
        "--loss-fn": Alias(
            "loss_fn", str, refusal="We have RADIAL's approach_2, as --robust radial.", accepted=("approach_2",)
        ),
        "--optimizer": Alias(None, str.lower, refusal="We train with Adam. Leave it out.", accepted=("adam",)),
        "--amsgrad": Alias(None, str, refusal="We train with plain Adam. Leave it out."),
        "--decay-zero": Alias(None, refusal="Use --explore-start 0.01 --explore-end 0 --explore-steps N."),
        "--resume-training": Alias(
            None, str, refusal="Run the same command again to resume, or start from their file with --load-path."
        ),
        "--save-max": Alias(None, str, refusal="Use --eval-every N, which keeps the best weights too."),
        "--worse-bound": _NO_EFFECT,
        "--save-interval": _NO_EFFECT,
    },
}


def add_aliases(parser: Parser, command: str) -> None:
    group = parser.add_argument_group(
        "the command lines of BCL's authors", "Their scripts' flags work here too. docs/bcl-flags.md explains each."
    )
    for name, alias in ALIASES[command].items():
        if alias.convert:
            group.add_argument(name, dest=name, type=alias.convert, metavar="X", help=alias.help)
        else:
            group.add_argument(name, dest=name, action="store_const", const=alias.constant, help=alias.help)


def translate(arguments: Arguments, command: str) -> set[str]:
    """Rewrite `arguments` in our terms, and return the aliases that were used."""
    used = [name for name in arguments if name in ALIASES[command]]
    for name in used:
        alias, value = ALIASES[command][name], arguments.pop(name)
        if alias.refusal and value not in alias.accepted:
            raise UsageError(f"{name}{f' {value}' if alias.accepted else ''} has no counterpart here. {alias.refusal}")
        if alias.ours is None:
            log.info(f"{name} changes no result here, and is passed over.")
            continue
        if isinstance(value, list):
            value = [*arguments.get(alias.ours, []), *value]
        elif arguments.get(alias.ours, value) != value:
            raise UsageError(f"{name} contradicts another flag that sets {alias.ours}. Give only one.")
        arguments[alias.ours] = value
    if mode := arguments.pop("mode", None):
        if not on_procgen(arguments):
            raise UsageError("--distribution-mode is for Procgen. Name the game with --env-name.")
        arguments["env"] = f"procgen:{arguments['env'].split(':')[1]}:{mode}"
    return set(used)


def on_procgen(arguments: Arguments) -> bool:
    return str(arguments.get("env", "")).startswith("procgen:")


def complete(arguments: Arguments, used: set[str]) -> None:
    """Give flags the meaning that the authors' scripts give them together. `used` are those that were renamed."""
    if not used:
        return
    _set_eps(arguments)
    _set_folder(arguments)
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
    """Reinterpret the flags that we have too, but with another meaning than the authors'."""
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
