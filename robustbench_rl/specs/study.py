"""A study's file: the methods, seeds and games of a paper's main table. Imports no torch."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from robustbench_rl.errors import unknown
from robustbench_rl.schema import Record, UpToABillion, UpToAThousand, bundled_files
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.evaluation import MAX_EPISODES
from robustbench_rl.specs.stored import read_stored_toml
from robustbench_rl.specs.threats import StepShare

MAX_RUNS = 10_000
_NAME = re.compile(r"\w([\w +.-]{0,58}[\w+])?")  # it also names a folder
_SET_BY_THE_STUDY = ("seed", "out", "from", "env", "agent", "device", "threads", "workers", "cluster", "final_attack")

AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Study(Record):
    description: str = ""
    envs: Annotated[tuple[str, ...], AsList, Field(min_length=1)]
    agent: str
    seeds: UpToAThousand | Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] = 3
    """How many training seeds, or which. Each has its own parent."""
    eps: Annotated[tuple[float | str, ...], AsList, Field(min_length=1)]
    """The values that are evaluated. Methods train to the largest."""
    threat: str = LINF
    step_share: StepShare = 1
    attacks: Annotated[tuple[str, ...], AsList, Field(min_length=1)] = ("standard",)
    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 20
    first_episode: NonNegativeInt = 0
    """The seed of the first episode that is evaluated. Choose another to tune on."""
    max_steps: UpToABillion | None = None
    train: dict[str, Any] = Field(default_factory=dict)
    """Settings of `train`, for the parents."""
    methods: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]
    """Settings of a phase, or with `variant` of a curriculum. An empty table is the parent itself."""

    @property
    def training_seeds(self) -> tuple[int, ...]:
        return tuple(range(self.seeds)) if isinstance(self.seeds, int) else self.seeds

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.methods:
            if not _NAME.fullmatch(name):
                raise ValueError(
                    f"A method's name is up to 60 letters, digits, spaces or + . - _, and not {name[:70]!r}."
                )
        for title, table in {
            "train": self.train,
            **{f"methods.{name}": own for name, own in self.methods.items()},
        }.items():
            if owned := table.keys() & _SET_BY_THE_STUDY:
                raise ValueError(f"{title}.{min(owned)} is set by the study for each run. Remove it.")
        if len(set(self.training_seeds)) < len(self.training_seeds):
            raise ValueError("A seed is listed twice. Keep one.")
        if (runs := len(self.envs) * len(self.methods) * len(self.training_seeds)) > MAX_RUNS:
            raise ValueError(f"It has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
        return self


def bundled_studies() -> dict[str, Path]:
    return bundled_files("recipes", "studies")


def read_study(reference: str) -> Study:
    path = Path(reference) if Path(reference).is_file() else bundled_studies().get(reference.lower(), Path(reference))
    if not path.suffix and not path.is_file():
        raise unknown("study", reference, bundled_studies())
    return Study.parse(read_stored_toml("study", path, names_in="methods"), reference)
