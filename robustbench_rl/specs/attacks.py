"""What users can set on an attack, and the suite files that list attacks. Imports no torch."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat

from robustbench_rl.errors import UsageError
from robustbench_rl.schema import Record, UpToABillion, UpToAMillion, bundled_files
from robustbench_rl.spaces.base import SPACES
from robustbench_rl.specs.stored import read_stored_toml

MAX_WIDTH = 256
_SOURCE = ":source="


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
    """Game steps in which director, beam, universal and fixed learn, for each agent and eps."""
    width: Annotated[int, Field(ge=2, le=MAX_WIDTH)] | None = None
    """Copies of each episode that beam searches in."""
    source: str | None = None
    """The model whose gradients transfer follows."""


class AttackRequest(AttackOptions):
    name: str


def names_a_file(request: str, suffix: str) -> bool:
    """Whether the request is such a file, and not an attack whose source is one."""
    return request.lower().endswith(suffix) and _SOURCE not in request


def split_options(text: Any) -> Any:
    """Read a request such as `pgd:steps=10` as a table with the keys `name` and `steps`."""
    if not isinstance(text, str):
        return text
    text, has_source, source = text.partition(_SOURCE)
    name, *pairs = (part.strip() for part in text.split(":"))
    if has_source:  # a model's name may have colons of its own
        source, *others = re.split(r":(?=(?:steps|step.size)=)", source)
        pairs += [f"source={source.strip()}", *others]
    if not all("=" in pair for pair in pairs):
        raise UsageError(f"Cannot read the attack '{text}'. Write settings as pgd:steps=10:restarts=5.")
    settings = (pair.split("=", 1) for pair in pairs)
    return {key.strip().lower().replace("-", "_"): value for key, value in settings} | {"name": name}


AttackRequests = Annotated[list[Annotated[AttackRequest, BeforeValidator(split_options)]], Field(min_length=1)]


class Suite(Record):
    description: str = ""
    attacks: AttackRequests
    box_attacks: AttackRequests | None = None
    """These take their place against agents with box actions."""

    def attacks_for(self, space: str) -> list[AttackRequest]:
        return getattr(self, f"{space}_attacks", None) or self.attacks


def read_suite(path: Path) -> Suite:
    return Suite.parse(read_stored_toml("suite", path), str(path))


def bundled_suites() -> dict[str, Path]:
    return bundled_files("attacks")


@cache
def suites(space: str = SPACES[0]) -> dict[str, tuple[str, ...]]:
    """The attacks of each bundled suite, as result files name them."""
    found = {name: read_suite(path).attacks_for(space) for name, path in bundled_suites().items()}
    return {name: tuple(attack.name for attack in attacks) for name, attacks in found.items()}
