"""CMA-ES (Hansen, 2016)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def cma_search(
    mean: NDArray[np.float64], population: int, diagonal: bool, rng: np.random.Generator, **options: Any
) -> Any:
    """The library's search, with `ask` and `tell`. It prints nothing, and draws only from `rng`."""
    import cma  # slow to import

    options |= {"popsize": population, "CMA_diagonal": diagonal, "verbose": -9, "seed": np.nan}
    return cma.CMAEvolutionStrategy(mean, 1.0, options | {"randn": lambda *shape: rng.standard_normal(shape)})
