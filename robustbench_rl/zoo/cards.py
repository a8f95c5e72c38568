"""Model cards: all that is needed to rebuild an agent from its weights. Imports no torch."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit
from pydantic import Field, PositiveFloat, StringConstraints, model_validator

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.files import write_atomically
from robustbench_rl.networks.architecture import BOX_HEADS, Architecture
from robustbench_rl.schema import Record, bundled_files, read_toml

CARD_FORMAT = 3  # only cards that need one of its keys are written with it
_FORMAT_2_ENV_KEYS = {"actions", "channels", "inputs", "normaliser", "eps_unit", "unclipped_actions"}
_FORMAT_3_ENV_KEYS = {"score", "time_feature", "contact_forces"}

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Download(Record):
    """Where somebody else's checkpoint is published."""

    url: str
    commit: str
    licence: str
    credit: str
    file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    """Its name in the cache, or in a local folder of checkpoints."""


class Adversary(Download):
    """One that the agent's authors trained against it."""

    sha256: Sha256
    published: float | None = None
    """The agent's return under it, by its authors."""


class Published(Record):
    """What the agent's authors report for this very file."""

    source: str
    clean: float | None = None
    attacked: float | None = None
    """Under the strongest attack that they tried, at the card's eps."""


class Training(Record):
    """One training run on the way to a model."""

    command: str
    steps: int
    seed: int
    parent: str | None = None
    note: str | None = None
    fell_short_at: float | None = None
    """The eps that it reached, if its verdict was that it fell short."""
    settings: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_older_note(cls, values: Any) -> Any:
        """Before format 3, only the note held the verdict."""
        if isinstance(values, dict) and "fell_short_at" not in values and "FELL SHORT" in str(values.get("note")):
            found = re.search(r"it reached eps (\S+) of", values["note"])
            return values | {"fell_short_at": found[1] if found else values.get("settings", {}).get("eps")}
        return values


class Card(Record):
    """Unless there is a `download`, the weights lie beside the card, as NAME.safetensors."""

    format: Literal[1, 2, 3] = 1
    agent: Annotated[str, StringConstraints(to_lower=True)]
    description: str = ""
    caveat: str | None = None
    """What a reader of its figures must know."""
    sha256: Sha256
    actions: Literal["sampled"] | None = None
    """How it plays by default, if not greedily."""
    eps: tuple[PositiveFloat, ...] | None = None
    """What it was published at, in the unit of `env`. Evaluation takes these by default."""
    env: EnvSpec
    architecture: Architecture
    download: Download | None = None
    published: Published | None = None
    adversary: Adversary | None = None
    history: tuple[Training, ...] = ()
    """Oldest first."""

    @property
    def about(self) -> dict[str, Any]:
        phases = [entry for entry in self.history if entry.settings.get("robust")]
        reached = phases[-1].fell_short_at if phases else None
        credit = self.download.credit if self.download else None
        return {"method": self.description, "credit": credit, "caveat": self.caveat, "eps_reached": reached}


def least_format(env: EnvSpec, architecture: Architecture, history: Sequence[Training]) -> Literal[1, 2, 3]:
    if env.plain().keys() & _FORMAT_3_ENV_KEYS or any(entry.fell_short_at is not None for entry in history):
        return 3
    new_network = architecture.own or architecture.head in BOX_HEADS
    return 2 if new_network or env.is_factory or env.plain().keys() & _FORMAT_2_ENV_KEYS else 1


def read_card(path: Path) -> Card:
    return Card.parse(read_toml(path, CARD_FORMAT), str(path))


def write_card(path: Path, card: Card) -> None:
    write_atomically(path, tomlkit.dumps(card.plain()))


def zoo_cards() -> dict[str, Path]:
    """The card of every model that can be asked for by name."""
    return bundled_files("models")
