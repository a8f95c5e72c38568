"""Calling and copying a user's policy. It cannot change a tensor of ours, and its exceptions show as its own."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import Policy, State
from robustbench_rl.user_code.imports import user_code

Copied = TypeVar("Copied")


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
    """Restores the batch axis, which a policy's squeeze() removes from a batch of one."""
    return values[None] if rows == 1 and isinstance(values, Tensor) and values.ndim == axes - 1 else values


class _DetachingLeftovers(TorchFunctionMode):
    """Lets deepcopy pass tensors that are part of a graph, as in weight_norm or a policy that keeps its last output."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_of(thing: Copied, shared: dict[int, Any] | None = None) -> Copied:
    with user_code(f"Copying the {type(thing).__name__}", loading=True), torch.no_grad(), _DetachingLeftovers():
        return copy.deepcopy(thing, shared)
