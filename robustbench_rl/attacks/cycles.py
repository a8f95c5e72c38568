"""Sign steps often end up swinging between two points. The rest of such a search need not be computed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_rl.accel.cuda_graphs import in_a_graph
from robustbench_rl.accel.early_exit import EarlyExit
from robustbench_rl.agents.policy import builtin_network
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
    # A GPU must not wait for an answer, and a user's network may give another gradient at the same point.
    if steps <= 2 or not start.is_cpu or in_a_graph() or not builtin_network(victim._runner.policy):
        return climb(victim, ball, start, step_size, steps)
    pairs, odd = divmod(steps, 2)
    exits, at = EarlyExit(victim, start), _Position(ball, climb(victim, ball, start, step_size, odd), step_size)
    for _ in range(pairs):
        point = climb(exits.victim, at.ball, at.point, at.step_size, 2)
        at = exits.stop(_equal_rows(point, at.point), point, at._replace(point=point))
        if exits.all_stopped:
            break
    return exits.finish(at.point)


def _equal_rows(one: Tensor, other: Tensor) -> Tensor:
    """[B]: whether each row is equal in both. NumPy is several times faster at this than torch."""
    return torch.from_numpy((one.flatten(1).numpy() == other.flatten(1).numpy()).all(1))
