"""What users can set on an attack, and the suite files that list attacks. Imports no torch."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from robustbench_rl.errors import UsageError
from robustbench_rl.schema import Record, UpToABillion, UpToAMillion, bundled_files, read_toml

SUITE_FORMAT = 2  # 2 has box_attacks


class AttackOptions(Record):
    steps: UpToAMillion | None = None
    """Gradient steps from each start; for square, queries."""
    step_size: PositiveFloat | None = None
    """A share of eps for fgsm, pgd, mad and critic; on the [0, 1] scale for the ri-fgsm attacks."""
    restarts: UpToAMillion | None = None
    """Starts to try for each observation."""
    horizon: UpToAMillion | None = None
    """Game steps for which lookahead holds to one way of steering."""
    train_steps: UpToABillion | None = None
    """Game steps in which director learns, for each agent and eps."""


class Entry(AttackOptions):
    name: str


def split_options(text: Any) -> Any:
    """`pgd:steps=10` as a table with `name` and `steps`."""
    if not isinstance(text, str):
        return text
    name, *pairs = (part.strip() for part in text.split(":"))
    if not all("=" in pair for pair in pairs):
        raise UsageError(f"Cannot read the attack '{text}'. Write settings as pgd:steps=10:restarts=5.")
    settings = (pair.split("=", 1) for pair in pairs)
    return {key.strip().lower().replace("-", "_"): value for key, value in settings} | {"name": name}


Entries = Annotated[list[Annotated[Entry, BeforeValidator(split_options)]], Field(min_length=1)]


class Suite(Record):
    format: Literal[1, 2] = 1
    description: str = ""
    attacks: Entries
    box_attacks: Entries | None = None
    """These take their place against agents with box actions."""


def read_suite(path: Path) -> Suite:
    return Suite.parse(read_toml(path, SUITE_FORMAT), str(path))


def bundled_suites() -> dict[str, Path]:
    return bundled_files("attacks")
