"""Bounds from auto_LiRPA (Xu et al., 2020): IBP, CROWN-IBP and CROWN."""

import logging
import sys
import warnings
from functools import cache
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_rl.bounds.interval import Bounds, Interval, refuse_hooks, score_bounds, sharing_weights
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.networks.layers import Centre, Gate
from robustbench_rl.networks.space_to_depth import Conv

# The library's operations whose rules we have found sound. Among the others, those for division, powers and softmax
# are not.
_SOUND = {
    "Input", "Linear", "MatMul", "Conv", "BatchNormalization", "Relu", "LeakyRelu", "Tanh", "Sigmoid", "Abs", "Add",
    "Sub", "Neg", "Mul", "MaxPool", "GlobalAveragePool", "ReduceMean", "ReduceSum", "Reshape",
    "Flatten", "Squeeze", "Unsqueeze", "Concat", "Transpose", "Gather", "Slice",
}  # fmt: skip
_SOUND_BY_A_CONSTANT = {"Linear", "MatMul", "Conv"}  # only their first input may depend on the observation
_INSTALL = "Its own requirements pin an old PyTorch, so run: pip install appdirs && pip install --no-deps auto_LiRPA"


def _refuse_unsound(bounded: Any) -> None:
    varying = set[str]()  # the nodes that depend on the observation
    while new := [node for node in bounded._modules.values() if node.name not in varying and _varies(node, varying)]:
        varying |= {node.name for node in new}
        for node in new:
            kind = type(node).__name__.removeprefix("Bound")
            if kind not in _SOUND or (kind == "LeakyRelu" and not 0 <= node.alpha <= 1):
                raise UnsupportedError(f"auto_LiRPA's rule for this network's {kind} is not known to be sound.")
    for node in bounded._modules.values():
        kind = type(node).__name__.removeprefix("Bound")
        if kind in _SOUND_BY_A_CONSTANT and any(each.name in varying for each in node.inputs[1:]):
            raise UnsupportedError(f"auto_LiRPA's rule for a {kind} with varying weights is not known to be sound.")


def _varies(node: Any, varying: set[str]) -> bool:
    kind = type(node).__name__
    return kind == "BoundInput" or (kind != "BoundShape" and any(each.name in varying for each in node.inputs))


class LirpaBounds(Bounds):
    """Bounds from auto_LiRPA. They share the module's parameters, so they stay valid as it is trained."""

    def __init__(self, module: nn.Module, example: Tensor, method: str) -> None:
        self._library, self._method = auto_lirpa(), method
        refuse_hooks(module)
        original, example = module, example[:1]
        module = sharing_weights(module)
        module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self._before: list[nn.Module] = []
        if type(module) is nn.Sequential and isinstance(module[0], Centre | Gate):  # maps a box to a box exactly
            self._before, module = [module[0]], module[1:]
        for layer in module.modules():
            if type(layer) is Conv:  # the same sums, in a form that can be traced
                layer.__class__ = nn.Conv2d  # type: ignore[assignment]
        self._module, self._by_batch_size = module, dict[int, Any]()
        try:
            with warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("ignore")
                self._actions = module(example).shape[1]
                self.gaps(Interval.around(example, 0.004))
        except UnsupportedError:
            raise
        except Exception as error:  # the library has no error type of its own
            raise UnsupportedError(
                f"auto_LiRPA's {method} cannot bound this network ({type(error).__name__}: {error})."
                + ("" if method == "IBP" else " Try --bounds interval.")
            ) from error
        self.check_against(original, example, type(original).__name__)

    def scores(self, region: Interval) -> Interval:
        identity = torch.eye(self._actions, device=region.lower.device)
        lower, negated_upper = self._least(torch.cat([identity, -identity]), region).chunk(2, 1)
        return Interval(lower, -negated_upper)

    def gaps(self, region: Interval) -> Interval:
        identity = torch.eye(self._actions, device=region.lower.device)
        distinct = identity == 0
        lead = region.lower.new_zeros(len(region.lower), self._actions, self._actions)
        lead[:, distinct] = self._least((identity[:, None] - identity[None])[distinct], region)
        return Interval(lead, -lead.transpose(1, 2))

    def _least(self, weights: Tensor, region: Interval) -> Tensor:
        """[B, K]: the least of each weighted sum [K, A] of the scores."""
        lower, upper = score_bounds(self._before, region)
        limits = self._library.PerturbationLpNorm(norm=float("inf"), x_L=lower, x_U=upper)
        point = self._library.BoundedTensor((lower + upper) / 2, limits)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            bounded, mixes = self._bounded(lower), weights.repeat(len(lower), 1, 1)
            try:
                least, _ = bounded.compute_bounds(x=(point,), C=mixes, method=self._method, bound_upper=False)
            except AssertionError:  # the library asserts that its bounds have not overflowed
                least = torch.full_like(mixes[..., 0], -torch.inf)
        return least

    def _bounded(self, example: Tensor) -> Any:
        """The library's module for this batch size. There is one for each size, since a trace may fix the size."""
        if len(example) not in self._by_batch_size:
            trained = {id(each) for each in self._module.parameters() if each.requires_grad}
            bounded = self._library.BoundedModule(self._module, example.detach(), device=example.device)
            _refuse_unsound(bounded)
            bounded.eval()
            for node in bounded.modules():
                if id(getattr(node, "param", None)) in trained:
                    node.training = True  # or the library would switch the parameter's gradient off
            for each in self._module.parameters():
                each.requires_grad_(id(each) in trained)
            self._by_batch_size[len(example)] = bounded
        return self._by_batch_size[len(example)]


def _patch_for_0_3() -> None:
    """The release on PyPI predates the NumPy and PyTorch that we use."""
    arraysetops: Any = sys.modules.setdefault("numpy.lib.arraysetops", ModuleType("numpy.lib.arraysetops"))
    arraysetops.isin = np.isin

    helper: Any = import_module("torch.onnx.symbolic_helper")
    # The exporter's globals have moved between PyTorch releases; its own functions know where they are.
    exporter: Any = sys.modules[helper.parse_args.__module__]
    helper._set_opset_version = lambda version: setattr(exporter.GLOBALS, "export_onnx_opset_version", version)

    node: Any = torch._C.Node
    node.__getitem__ = lambda self, name: getattr(self, self.kindOf(name))(name)


@cache
def auto_lirpa() -> Any:
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        if metadata.version("auto_LiRPA") == "0.3":
            _patch_for_0_3()
        library = import_module("auto_LiRPA")
        logging.getLogger("auto_LiRPA.utils").setLevel(logging.CRITICAL)  # it logs each error before it raises it
        return library
    except ImportError as error:
        raise UsageError(f"These bounds need auto_LiRPA ({error}). {_INSTALL}") from None
    finally:  # it sets up logging for the whole process as it loads
        root.handlers = handlers
        root.setLevel(level)
