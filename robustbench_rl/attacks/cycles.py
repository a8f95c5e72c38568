"""Sign steps often end up swinging between two points. The rest of such a search need not be computed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.accel.cuda_graphs import in_a_graph
from robustbench_rl.accel.early_exit import EarlyExit
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.threats.base import Ball

# From a victim, a ball, a start and a step size, to the point after so many steps. A step depends on no earlier one.
Climb = Callable[[Victim, Ball, Tensor, Tensor, int], Tensor]


class _Position(NamedTuple):
    ball: Ball
    point: Tensor
    step_size: Tensor


def repeat_steps(climb: Climb, victim: Victim, ball: Ball, start: Tensor, step_size: Tensor, steps: int) -> Tensor:
    """What `climb` gives, bit for bit. A row stops once two steps bring it back to where it was."""
    if steps <= 2 or not start.is_cpu or in_a_graph():  # a GPU must not wait for an answer
        return climb(victim, ball, start, step_size, steps)
    pairs, odd = divmod(steps, 2)
    exits, at = EarlyExit(victim, start), _Position(ball, climb(victim, ball, start, step_size, odd), step_size)
    for _ in range(pairs):
        before, point = at.point, climb(exits.victim, at.ball, at.point, at.step_size, 2)
        at, swings = at._replace(point=point), _equal_rows(point, before)
        if not (unfinished := len(swings) - int(swings.sum())):
            break
        # Some that swing stay in the batch, where they change no more, so that it needs no padding.
        if leaving := len(swings) - victim._runner.rows_to_keep(len(swings), unfinished):
            at = exits.stop(torch.from_numpy(swings & (swings.cumsum() <= leaving)), point, at)
    return exits.finish(at.point)


def _equal_rows(one: Tensor, other: Tensor) -> NDArray[np.bool_]:
    """[B]: whether each row is equal in both. NumPy is several times faster at this than torch."""
    return (one.numpy() == other.numpy()).reshape(len(one), -1).all(1)
