"""Gradients for policies that hide theirs (BPDA: Athalye et al., 2018)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_FLATTENING = {"round", "floor", "ceil", "trunc", "sign", "softmax", "sigmoid", "tanh", "hardtanh", "clamp", "clip"}


class BPDA(TorchFunctionMode):
    """Within it, rounding and saturating functions give their true values, and the gradient of the identity."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        source = args[0] if args else None
        if getattr(func, "__name__", "") in _FLATTENING and isinstance(source, Tensor) and source.requires_grad:
            return result.detach() + (source - source.detach()).nan_to_num()
        return result
