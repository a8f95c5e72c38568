"""Recipes: a whole curriculum as one TOML file. Imports no torch."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, model_validator

from robustbench_rl import seeds
from robustbench_rl.eps import Eps
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.settings import Hardware
from robustbench_rl.schema import Record, UpToAThousand, UpToATrillion, bundled_files, read_recipe
from robustbench_rl.training.defences.registry import DEFENCES, adds_to_standard_loss
from robustbench_rl.training.settings.options import Reporting
from robustbench_rl.training.settings.shared import Robust

RECIPE_FORMAT = 2  # of curriculum.json too. Only a folder that was started in format 1 keeps its defaults.
Variant = Literal["at", "ncl", "bcl-c", "bcl-mos", "bcl-radial", "bcl-radial-at", "bcl-distill", "bcl-radial-distill"]
_SET_BY_THE_CURRICULUM = ("robust", "eps", "eps_start", "seed")


class CurriculumMachine(Reporting, Hardware):
    pass


class Thresholds(Record):
    clean: float = 0.9
    attacked: float = 0.8
    relative: bool = True
    """Whether the two are shares of the parent's clean return, or returns."""

    def resolve(self, parent_clean: float) -> tuple[float, float]:
        if not self.relative:
            return self.clean, self.attacked
        # 0.9 allows a tenth less, for negative returns too.
        clean, attacked = (parent_clean - (1 - share) * abs(parent_clean) for share in (self.clean, self.attacked))
        return clean, attacked


class Scoring(Record):
    attacks: Annotated[tuple[str, ...], Field(min_length=1)] = ("pgd",)
    """Attacks, suites or greedy-worst-case. The lowest return counts."""
    episodes: Annotated[int, Field(ge=1, le=len(seeds.SELECTION))] = 30


class Schedule(Record):
    """The keys of a recipe that are also flags."""

    variant: Variant = "bcl-mos"
    """Which curriculum to follow."""
    eps: Eps | None = None
    """The eps to reach, in 1/255 or in the parent's own unit."""
    start: Eps = 0
    """The eps that the parent is already trained for."""
    increment: Annotated[Eps, Field(ge=0.01)] = 5
    """Spacing of the eps grid, beyond any `grid` that the recipe lists (default: 5)."""
    switch_at: Eps | None = None
    """Two-stage variants: leave RADIAL after this eps even if it has not failed."""
    loss: Robust = "at"
    """at or radial, for the ncl variant; or file.py:Defence, which takes the place of both in any variant."""
    phase_steps: UpToATrillion | None = None
    """Environment steps in each run (default: by the game and by how far eps rises)."""
    k: Annotated[int, Field(ge=1, le=100)] | None = None
    """Most runs in a phase (default: the variant's)."""
    k_min: UpToAThousand | None = None
    """Fewest runs in a phase (default: the variant's)."""
    skip: bool | None = None
    """Skip each eps at which the model already meets the thresholds (default: the variant's)."""
    max_failures: UpToAThousand = 2
    """Failed phases in a row that end a stage."""
    seed: NonNegativeInt = 0
    """Seed from which each run's own is derived."""


class Recipe(Schedule):
    format: Literal[1, 2] = 2
    description: str = ""
    parent: Annotated[str | None, Field(alias="from")] = None
    env: str | None = None
    agent: str | None = None
    grid: tuple[Eps, ...] = ()
    thresholds: Thresholds = Thresholds()
    score: Scoring = Scoring()
    train: dict[str, Any] = Field(default_factory=dict)
    """Training settings for every phase. The three tables below add to them for one kind of phase."""
    at: dict[str, Any] = Field(default_factory=dict)
    radial: dict[str, Any] = Field(default_factory=dict)
    distill: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def with_flags(cls, values: Mapping[str, Any], flags: Mapping[str, Any], source: str) -> Self:
        """Flags win over the table `when.VARIANT`, and that over the rest of the recipe."""
        values, special = dict(values), values.get("when", {})
        known = [name.replace("-", "_") for name in (*get_args(Variant), "ncl-radial")]
        tables = isinstance(special, dict) and all(isinstance(table, dict) for table in special.values())
        if not tables or special.keys() - set(known):
            raise UsageError(f"{source}: `when` takes a table for each of: {', '.join(known).replace('_', '-')}.")
        values.pop("when", None)
        variant, loss = ((values | dict(flags)).get(key) for key in ("variant", "loss"))
        name = "ncl-radial" if (variant, loss) == ("ncl", "radial") else str(variant or "bcl-mos")
        for key, value in special.get(name.replace("-", "_"), {}).items():
            both_tables = isinstance(value, dict) and isinstance(values.get(key), dict)
            values[key] = values[key] | value if both_tables else value
        recipe = cls.parse(values | dict(flags), source)
        if "phase_steps" not in flags:
            return recipe
        without_steps = {  # the flag is for every kind of phase, whatever the recipe gives each
            name: {key: value for key, value in getattr(recipe, name, {}).items() if key != "steps"}
            for name in DEFENCES.keys() & cls.model_fields.keys()
        }
        return recipe.model_copy(update=without_steps)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not adds_to_standard_loss(self.loss):
            raise ValueError(f"loss must be at, radial or file.py:Defence, not {self.loss}.")
        for before, after in pairwise(self.grid):
            if after <= before:
                raise ValueError(f"grid must rise, but {after:g} follows {before:g}.")
        if self.eps is None and not self.grid:
            raise ValueError("There is no eps to reach. Give --eps.")
        if self.target <= self.start:
            raise ValueError(f"eps ({self.target:g}) must be above start ({self.start:g}).")
        if self.k and self.k_min and self.k_min > self.k:
            raise ValueError(f"k_min ({self.k_min}) is above k ({self.k}).")
        for table in ("train", "at", "radial", "distill"):
            if owned := getattr(self, table).keys() & _SET_BY_THE_CURRICULUM:
                raise ValueError(f"{table}.{min(owned)} is set by the curriculum for each run. Remove it.")
        return self

    @property
    def target(self) -> float:
        return self.grid[-1] if self.eps is None else self.eps

    def eps_grid(self) -> list[float]:
        """The values above `start`, ending at the target."""
        values = [eps for eps in self.grid if self.start < eps < self.target]
        origin = max((self.start, *self.grid))
        count = int((self.target - origin) / self.increment)
        beyond = (round(origin + step * self.increment, 9) for step in range(1, count + 1))
        return [*values, *(eps for eps in beyond if eps < self.target), self.target]


def bundled_recipes() -> Mapping[str, Path]:
    return bundled_files("recipes")


def recipe_values(reference: str) -> dict[str, Any]:
    return read_recipe(reference, bundled_recipes(), RECIPE_FORMAT)
