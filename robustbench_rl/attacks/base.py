"""The seam between the evaluator and attacks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.ascent import Loss, input_gradient


@dataclass(frozen=True)
class Victim:
    """What an attack may know and ask about the agent, for one batch of observations."""

    clean_scores: Tensor
    """[B, A], on the true observations."""
    possible: Tensor
    """[B, A]; False where bounds prove that no perturbation leads to the action."""
    _runner: Runner
    _state: State
    # Summed on the device and looked at once, after the attack, so that a GPU never has to wait.
    _gradient_sums: list[Tensor] = field(default_factory=list)

    @property
    def action(self) -> Tensor:
        """[B], the best-scored action on the true observations."""
        return self.clean_scores.argmax(1)

    def scores(self, obs: Tensor) -> Tensor:
        """The agent's float32 scores [B, A] for these observations."""
        return self._runner.scores(obs, self._state)

    def gradient(self, obs: Tensor, loss: Loss) -> Tensor:
        """The gradient of `loss(scores)`, one value a row, with respect to `obs`.

        This is the fast path: `loss` sees scores that may be in reduced precision and shifted by a
        constant for each row.
        """
        slope = input_gradient(lambda point: self._runner.search_scores(point, self._state), loss, obs)
        total = slope.sum()
        self._gradient_sums[:] = [sum(self._gradient_sums, total)]
        return slope

    def rows(self, index: Tensor) -> "Victim":
        """The victim for some of the rows. Repeat an index to try several candidates at once."""
        state = None if self._state is None else self._state[index]
        return Victim(self.clean_scores[index], self.possible[index], self._runner, state, self._gradient_sums)

    def _check_gradients(self) -> None:
        for total in self._gradient_sums:
            self._runner.refuse_nan(torch.isnan(total), "gradients")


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
