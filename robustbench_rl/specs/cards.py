"""Model cards: all that is needed to rebuild an agent from its weights. Imports no torch."""

from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit
from pydantic import Field, PositiveFloat, StringConstraints

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.files import write_atomically
from robustbench_rl.networks.architecture import Architecture
from robustbench_rl.schema import Record, bundled_files
from robustbench_rl.specs.catalogue import NO_DEFENCE
from robustbench_rl.specs.migrate import stamped
from robustbench_rl.specs.stored import read_stored_toml

_AIDS = {"anchor": "anchor", "pace": "pacing", "guard": "guard"}  # ours, and no part of any paper's defence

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
    """An adversary that the agent's authors trained against it."""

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
    """Every one that the run used. One that is left out was unset."""

    @property
    def is_robust(self) -> bool:
        return self.settings.get("robust", NO_DEFENCE) != NO_DEFENCE


class Card(Record):
    """A model's description. Unless there is a `download`, the weights lie beside the card, as NAME.safetensors."""

    agent: Annotated[str, StringConstraints(to_lower=True)]
    description: str = ""
    caveat: str | None = None
    """What a reader of its figures must know."""
    sha256: Sha256
    actions: Literal["sampled"] | None = None
    """How it plays by default, if not greedily."""
    eps: tuple[PositiveFloat, ...] | None = None
    """What it was published at, in the unit of `env`. Evaluation takes these by default."""
    smooth: PositiveFloat | None = None
    """The deviation of the Gaussian noise that it adds to each new observation, in that unit."""
    env: EnvSpec
    architecture: Architecture
    download: Download | None = None
    published: Published | None = None
    adversary: Adversary | None = None
    history: tuple[Training, ...] = ()
    """Oldest first."""

    @property
    def about(self) -> dict[str, Any]:
        phases = [entry for entry in self.history if entry.is_robust]
        reached = phases[-1].fell_short_at if phases else None
        credit = self.download.credit if self.download else None
        aids = ", ".join(words for key, words in _AIDS.items() if any(entry.settings.get(key) for entry in phases))
        return {
            "method": self.description,
            "credit": credit,
            "caveat": self.caveat,
            "eps_reached": reached,
            "aids": aids,
        }


def read_card(path: Path) -> Card:
    return Card.parse(read_stored_toml("card", path), str(path))


def write_card(path: Path, card: Card) -> None:
    write_atomically(path, tomlkit.dumps(stamped("card", card.plain())))


def zoo_cards() -> dict[str, Path]:
    """The card of every model that can be asked for by name."""
    return bundled_files("models")
