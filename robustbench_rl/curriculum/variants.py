"""The variants, each as a list of stages. Imports no torch."""

from dataclasses import dataclass, replace

from robustbench_rl.curriculum.recipe import Recipe
from robustbench_rl.training.defences.registry import DEFENCES, adds_to_standard_loss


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
    own = recipe.loss not in DEFENCES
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
