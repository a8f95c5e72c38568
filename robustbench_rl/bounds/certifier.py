"""Which actions an attacker could possibly cause, by any backend."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from robustbench_rl.agents.policy import decision_module
from robustbench_rl.agents.runner import Runner
from robustbench_rl.agents.tiles import Tiles
from robustbench_rl.bounds.interval import Interval, box, check_supported, gap_bounds

LIRPA_METHODS = {"lirpa-ibp": "IBP", "crown-ibp": "CROWN-IBP", "crown": "CROWN"}
# Bounds and networks both round. A gap counts as proved only beyond this share of the scores' size.
ROUNDING_MARGIN = 1e-4


class Certifier:
    """Raises UnsupportedError if the backend cannot bound the runner's policy."""

    def __init__(self, runner: Runner, backend: str = "interval") -> None:
        module = decision_module(runner.policy)
        self._gaps: Callable[[Interval], Interval]
        if backend == "interval":
            check_supported([module])
            self._gaps = partial(gap_bounds, list(module) if type(module) is nn.Sequential else [module])
            self._leads = runner.replayed("interval bounds", partial(_least_leads, self._gaps))
            with torch.no_grad():
                self._tiles = Tiles.probe(lambda obs: self._gaps(box(obs, 0.01)).lower, runner.sample)
        else:
            from robustbench_rl.bounds.lirpa import LirpaBounds

            self._gaps = LirpaBounds(module, runner.sample[:1], LIRPA_METHODS[backend]).gaps
            self._leads = partial(_least_leads, self._gaps)
            self._tiles = Tiles((1,))  # CROWN needs gigabytes for a batch

    def possible(self, obs: Tensor, scores: Tensor, eps: Tensor | float) -> Tensor:
        """[B, A]: False for each action that some other action beats everywhere within `eps` of `obs`."""
        lead = self._tiles.map(self._leads, *box(obs, eps))
        margin = ROUNDING_MARGIN * (1 + scores.abs().amax(1))
        return ~(lead > margin[:, None, None]).any(1)


def _least_leads(gaps: Callable[[Interval], Interval], lower: Tensor, upper: Tensor) -> Tensor:
    return gaps(Interval(lower, upper)).lower
