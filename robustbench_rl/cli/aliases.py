"""The flags of the BCL repository's scripts: each as one of ours, as having no effect, or with what to type instead."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.errors import UsageError

log = logging.getLogger(__name__)


class Alias(NamedTuple):
    ours: str | None  # None for a flag that changes no result
    convert: Callable[[str], Any] | None = None  # None for a flag that takes no value
    constant: Any = None
    refusal: str = ""  # what to do instead, unless its value is among `accepted`
    accepted: tuple[str, ...] = ()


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
    group = parser.add_argument_group("flags of the BCL repository (see docs/bcl-flags.md)")
    for name, alias in ALIASES[command].items():
        if alias.convert:
            group.add_argument(name, dest=name, type=alias.convert, metavar="X")
        else:
            group.add_argument(name, dest=name, action="store_const", const=alias.constant)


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
