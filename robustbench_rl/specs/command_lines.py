"""Writing settings as flags, for help texts and for the command on a card."""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from robustbench_rl.specs.catalogue import LINF, THREATS
from robustbench_rl.specs.threats import as_flags, name_of, typed_size


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def command_line(words: Iterable[str], values: Mapping[str, Any]) -> str:
    """A command that repeats a run, for its card."""
    line = ["robustbench-rl", *words]
    for name, value in values.items():
        if isinstance(value, bool):
            line.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            line += [flag(name), *map(str, value if isinstance(value, list | tuple) else [value])]
    return shlex.join(line)


def check_command(folder: Path, eps: float, unit: str | None, threat: str = LINF) -> str:
    """The command that evaluates a run's model, under `standard` if it was trained for an eps."""
    attack = ["--attack", "standard", "--eps", typed_size(eps, threat, unit)] if eps else []
    if name_of(threat) in THREATS:
        attack += [word for name, value in as_flags(threat).items() if value for word in (flag(name), value)]
    else:
        attack += ["--threat", f"FILE.py:{threat.partition('(')[0]}"]
    attack += ["--eps-unit", "std"] if eps and unit == "std" else []
    return shlex.join(["evaluate", "--model", str(folder / "model.toml"), *attack])
