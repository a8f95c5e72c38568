"""Copying a user's module, which may hold tensors that deepcopy refuses."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_rl.user_code import user_code

Copied = TypeVar("Copied")


class _DetachingLeftovers(TorchFunctionMode):
    """weight_norm, and any policy that keeps its last output, hold tensors that are part of a graph."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_of(thing: Copied, shared: dict[int, Any] | None = None) -> Copied:
    with user_code(f"Copying the {type(thing).__name__}", loading=True), torch.no_grad(), _DetachingLeftovers():
        return copy.deepcopy(thing, shared)
