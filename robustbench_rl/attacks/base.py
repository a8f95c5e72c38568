"""The seam between the evaluator and attacks."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.graphs import in_a_graph
from robustbench_rl.agents.observations import to_whole_pixels
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner, nan_if_broken
from robustbench_rl.attacks.ascent import Loss, input_gradient
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.effects import effects_of


@dataclass(frozen=True)
class Victim:
    """What an attack may know and ask about the agent, for one batch of observations."""

    clean_scores: Tensor
    """[B, A], on the true observations."""
    possible: Tensor
    """[B, A]; False where bounds prove that no perturbation leads to the action."""
    _runner: Runner
    _state: State
    _env: EnvSpec | None = None
    _whole_pixels: bool = False
    # Summed on the device and looked at once, after the attack, so that a GPU never has to wait.
    _gradient_sums: list[Tensor] = field(default_factory=list)

    @property
    def action(self) -> Tensor:
        """[B], the best-scored action on the true observations."""
        return self.clean_scores.argmax(1)

    @property
    def effects(self) -> Tensor:
        """[A], a number for each action that is equal for actions which do the same in the game."""
        numbers = effects_of(self._env) if self._env else range(self.clean_scores.shape[1])
        return torch.tensor(numbers, device=self.clean_scores.device)

    def scores(self, obs: Tensor) -> Tensor:
        """The agent's float32 scores [B, A] for these observations."""
        scores = self._runner.scores(self._shown(obs), self._state)
        if in_a_graph():
            self._watch_for_nan(nan_if_broken(scores))
        return scores

    def gradient(self, obs: Tensor, loss: Loss) -> Tensor:
        """The gradient of `loss(scores)`, one value a row, with respect to `obs`.

        This is the fast path: `loss` sees scores that may be in reduced precision and shifted by a
        constant for each row.
        """
        return self._scores_and_gradient(obs, loss)[1]

    def rows(self, index: Tensor) -> "Victim":
        """The victim for some of the rows. Repeat an index to try several candidates at once."""
        state = None if self._state is None else self._state[index]
        return replace(self, clean_scores=self.clean_scores[index], possible=self.possible[index], _state=state)

    def _scores_and_gradient(self, obs: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        found = []

        def scores(point: Tensor) -> Tensor:
            found.append(self._runner.search_scores(point, self._state))
            return found[0]

        slope = input_gradient(scores, loss, self._shown(obs))
        self._watch_for_nan(slope)
        return found[0].detach(), slope

    def _in_one_go(self, name: Hashable, loop: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """`loop(victim, *rows)`, for a loop that draws nothing and never looks at a value. A GPU replays it whole."""
        # A graph keeps the loop, which must not keep the runner that keeps the graph.
        blank = replace(self, _runner=weakref.proxy(self._runner))

        def on_tile(clean_scores: Tensor, *tile: Tensor) -> Tensor:
            state = None if blank._state is None else tile[-1]
            victim = replace(blank, clean_scores=clean_scores, _state=state, _gradient_sums=[])
            return loop(victim, *tile[: len(rows)]).masked_fill_(victim._gradient_sums[0].isnan(), torch.nan)

        state = [] if self._state is None else [self._state]
        point = self._runner.search_loop((name, self._whole_pixels), on_tile, self.clean_scores, *rows, *state)
        self._watch_for_nan(point)
        return point

    def _watch_for_nan(self, values: Tensor) -> None:
        self._gradient_sums[:] = [sum(self._gradient_sums, values.sum())]

    def _shown(self, obs: Tensor) -> Tensor:
        return to_whole_pixels(obs) if self._whole_pixels else obs

    def _check_gradients(self) -> None:
        for total in self._gradient_sums:
            self._runner.refuse_nan(torch.isnan(total), "gradients or attacked scores")


class Attack(ABC):
    """Chooses what the agent sees. The evaluator clips the answer and judges it."""

    deterministic: bool = False
    """True promises that `perturb` ignores `rng` and keeps no memory, so outcomes may be cached."""
    needs_gradients: bool = True
    cost: float = 30.0
    """Roughly how many gradients one observation takes. Used to order jobs and estimate the time left."""

    @abstractmethod
    def perturb(self, victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        """Perturbed observations, shaped like `obs`.

        `eps` is on the [0, 1] scale, with one value a row, and broadcasts against `obs`.
        """
