"""Recipes, each a whole curriculum as one TOML file, and the stages of each variant."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, model_validator

from robustbench_rl import seeds
from robustbench_rl.eps import Eps
from robustbench_rl.errors import UsageError
from robustbench_rl.schema import Record, UpToAThousand, UpToATrillion, bundled_files
from robustbench_rl.specs.catalogue import DEFENCES, LINF, adds_to_standard_loss
from robustbench_rl.specs.evaluation import Hardware
from robustbench_rl.specs.stored import read_recipe
from robustbench_rl.specs.threats import StepShare, eps_rule
from robustbench_rl.specs.training import KnownThreat, Robust, RunOptions

Variant = Literal["at", "ncl", "bcl-c", "bcl-mos", "bcl-radial", "bcl-radial-at", "bcl-distill", "bcl-radial-distill"]
BCL_LOSSES = ("at", "radial")
_SET_BY_THE_CURRICULUM = ("robust", "threat", "step_share", "eps", "eps_start", "seed")


class CurriculumMachine(RunOptions, Hardware):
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
    threat: KnownThreat = LINF
    """The threat that the phases train against and are scored under, as for evaluate."""
    step_share: StepShare = 1
    eps: Eps | None = None
    """The eps to reach: in 1/255, or in the parent's or the threat's own unit."""
    start: Eps = 0
    """The eps that the parent is already trained for."""
    increment: Annotated[Eps, Field(ge=0.01)] = 5
    """Spacing of the eps grid, beyond any `grid` that the recipe lists (default: 5; under other threats, eps / 2)."""
    switch_at: Eps | None = None
    """Two-stage variants: leave RADIAL after this eps even if it has not failed."""
    loss: Robust = "at"
    """at or radial, for the ncl variant; any other defence takes the place of both in any variant."""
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
    description: str = ""
    parent: Annotated[str | None, Field(alias="from")] = None
    env: str | None = None
    agent: str | None = None
    grid: tuple[Eps, ...] = ()
    thresholds: Thresholds = Thresholds()
    score: Scoring = Scoring()
    train: dict[str, Any] = Field(default_factory=dict)
    """Training settings for every phase."""
    by_loss: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Further settings for one kind of phase. A recipe writes each as a table named for its defence."""

    @model_validator(mode="before")
    @classmethod
    def _gather_tables(cls, values: dict[str, Any]) -> dict[str, Any]:
        tables = {key.replace("_", "-"): values[key] for key in values if key.replace("_", "-") in DEFENCES}
        rest = {key: value for key, value in values.items() if key.replace("_", "-") not in tables}
        return rest | {"by_loss": {name: table for name, table in tables.items() if table != {}}} if tables else rest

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
        if recipe.threat != LINF and "increment" not in recipe.model_fields_set:
            half = math.ceil(recipe.target / 2) if eps_rule(recipe.threat).whole else recipe.target / 2
            recipe = recipe.model_copy(update={"increment": max(half, 0.01)})
        if "phase_steps" not in flags:
            return recipe
        # The flag is for every kind of phase, whatever the recipe gives each.
        kept = {name: {key: table[key] for key in table if key != "steps"} for name, table in recipe.by_loss.items()}
        return recipe.model_copy(update={"by_loss": {name: table for name, table in kept.items() if table}})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not adds_to_standard_loss(self.loss):
            raise ValueError(f"loss must be a defence such as at, radial or file.py:Defence, not {self.loss}.")
        for before, after in pairwise(self.grid):
            if after <= before:
                raise ValueError(f"grid must rise, but {after:g} follows {before:g}.")
        if self.eps is None and not self.grid:
            raise ValueError("There is no eps to reach. Give --eps.")
        if self.target <= self.start:
            raise ValueError(f"eps ({self.target:g}) must be above start ({self.start:g}).")
        if self.k and self.k_min and self.k_min > self.k:
            raise ValueError(f"k_min ({self.k_min}) is above k ({self.k}).")
        for table, settings in {"train": self.train, **self.by_loss}.items():
            if owned := settings.keys() & _SET_BY_THE_CURRICULUM:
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
    return read_recipe(reference, bundled_recipes())


@dataclass(frozen=True)
class Stage:
    loss: str  # "at", "radial", "distill" or the name of the user's defence
    k_min: int
    k: int
    skip: bool = False
    direct: bool = False  # one phase, which ramps straight to the target
    grid: tuple[float, ...] = ()


_MOS = Stage("at", 1, 3, skip=True)
_RADIAL = Stage("radial", 1, 3)

VARIANTS = {
    "at": [Stage("at", 1, 1, direct=True)],
    "ncl": [Stage("at", 1, 1)],
    "bcl-c": [Stage("at", 3, 3)],
    "bcl-mos": [_MOS],
    "bcl-radial": [_RADIAL],
    "bcl-radial-at": [_RADIAL, _MOS],
    "bcl-distill": [Stage("distill", 1, 3)],
    "bcl-radial-distill": [_RADIAL, Stage("distill", 1, 3, direct=True)],
}


def stages_of(recipe: Recipe) -> list[Stage]:
    """The variant's stages, with the recipe's grid and overrides."""
    stages, grid = [], recipe.eps_grid()
    own = recipe.loss not in BCL_LOSSES
    for position, stage in enumerate(VARIANTS[recipe.variant], start=1):
        hands_over = position < len(VARIANTS[recipe.variant])
        limit = recipe.switch_at if hands_over and recipe.switch_at is not None else recipe.target
        k = recipe.k or max(stage.k, recipe.k_min or 1)
        stages.append(
            replace(
                stage,
                loss=recipe.loss
                if recipe.variant == "ncl" or (own and adds_to_standard_loss(stage.loss))
                else stage.loss,
                k=k,
                k_min=recipe.k_min or (k if stage.k_min == stage.k > 1 else stage.k_min),
                skip=not stage.direct and (stage.skip if recipe.skip is None else recipe.skip),
                grid=(recipe.target,) if stage.direct else tuple(eps for eps in grid if eps <= limit),
            )
        )
    return stages
