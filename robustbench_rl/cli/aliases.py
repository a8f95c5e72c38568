"""The flags of the BCL repository's scripts, as ours."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.eps import parse_eps
from robustbench_rl.errors import UsageError


class Alias(NamedTuple):
    ours: str
    convert: Callable[[str], Any] | None = None  # None for a flag that takes no value
    constant: Any = None


def _device(index: str) -> str:
    return "cpu" if index == "-1" else f"cuda:{index}"


def _procgen(name: str) -> str:
    return name if name.startswith("procgen:") else f"procgen:{name}"


_SHARED = {
    "--env-name": Alias("env", _procgen),
    "--gpu-id": Alias("device", _device),
    "--gpu": Alias("device", _device),
}
ALIASES = {
    "evaluate": _SHARED
    | {
        "--load-path": Alias("model", lambda path: [path]),
        "--model-file": Alias("model", lambda path: [path]),
        "--num-episodes": Alias("episodes", str),
        "--max-episode-length": Alias("max_steps", str),
        "--deterministic": Alias("actions", constant="greedy"),
        "--nominal": Alias("attack", constant=["none"]),
        "--standard": Alias("attack", constant=["none"]),
        "--pgd": Alias("attack", constant=["pgd"]),
        "--fgsm": Alias("attack", constant=["fgsm"]),
        "--RI_FGSM": Alias("attack", constant=["ri-fgsm"]),
        "--RI_FGSM_Multi": Alias("attack", constant=["ri-fgsm-multi"]),
        "--RI_FGSM_Multi_T": Alias("attack", constant=["ri-fgsm-multi-t"]),
    },
    "train": _SHARED
    | {
        "--load-path": Alias("from", str),
        "--model-file": Alias("from", str),
        "--total-frames": Alias("steps", str),
        "--exp-name": Alias("out", lambda name: Path("runs", name)),
        "--linear-kappa": Alias("linear_kappa", constant=True),
        "--attack-epsilon-start": Alias("eps_start", str),
        "--attack-epsilon-end": Alias("increment", float),
        "--epsilon-end": Alias("increment", float),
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
        ours, value = ALIASES[command][name].ours, arguments.pop(name)
        if isinstance(value, list):
            value = [*arguments.get(ours, []), *value]
        elif arguments.get(ours, value) != value:
            raise UsageError(f"{name} contradicts another flag that sets {ours}. Give only one.")
        arguments[ours] = value
    return set(used)


def complete_training(arguments: Arguments, used: set[str]) -> None:
    """Their scripts give a phase as a start and an increment, and have defaults of their own."""
    increment = arguments.pop("increment", None)
    if increment is not None and "eps" in arguments:
        raise UsageError("--eps and the increment both set where the ramp ends. Give only one.")
    if "eps" not in arguments and (increment is not None or (used and arguments.keys() & {"eps_start", "robust"})):
        # They write 1/255 as 3.92e-3.
        step = 1 if increment is None else round(increment * 255, 2)
        arguments["eps"] = parse_eps(arguments.get("eps_start", 0)) + step
        arguments.setdefault("robust", "at")
    if arguments.pop("linear_kappa", False):
        arguments.setdefault("kappa", 1.0)
        arguments.setdefault("kappa_end", 0.5)
    if used and "from" in arguments:
        arguments.setdefault("out", Path("runs", f"{Path(arguments['from']).stem}-eps{arguments.get('eps', 0)}"))
