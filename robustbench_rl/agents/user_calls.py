"""Calling a user's policy so that it cannot change a tensor of ours, and its exceptions show as theirs."""

from typing import Any

from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy, State
from robustbench_rl.user_code import user_code


class UserCalls:
    def __init__(self, policy: Policy, name: str) -> None:
        self._policy, self._what = policy, f"The policy {name}"

    def scores(self, obs: Tensor, state: State) -> Tensor:
        with user_code(self._what):
            scores = _copy(self._policy.scores(obs.clone(), _copy(state)))
        return _with_batch_axis(scores, len(obs), axes=2)

    def act(self, obs: Tensor, state: State, rng: Draws) -> tuple[Tensor, State]:
        with user_code(self._what):
            action, after = self._policy.act(obs.clone(), _copy(state), rng)
        return _with_batch_axis(_copy(action), len(obs), axes=1), _copy(after)

    def next_state(self, obs: Tensor, state: State, action: Tensor) -> State:
        with user_code(self._what):
            return _copy(self._policy.next_state(obs.clone(), _copy(state), action.clone()))


def _copy(value: Any) -> Any:
    """The policy may also keep what it returns, and change it later."""
    return value.clone() if isinstance(value, Tensor) else value


def _with_batch_axis(values: Any, rows: int, axes: int) -> Any:
    """squeeze() takes it away from a batch of one."""
    return values[None] if rows == 1 and isinstance(values, Tensor) and values.ndim == axes - 1 else values
