"""Bounds from auto_LiRPA (Xu et al., 2020): IBP, CROWN-IBP and CROWN."""

import copy
import warnings

import torch
from torch import Tensor, nn

from robustbench_rl.bounds.interval import Interval, box, score_bounds
from robustbench_rl.bounds.lirpa_compat import auto_lirpa
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.networks.layers import Centre, Conv, Gate


class LirpaBounds:
    def __init__(self, module: nn.Module, example: Tensor, method: str) -> None:
        self._library, self._method = auto_lirpa(), method
        module = copy.deepcopy(module).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self._before: list[nn.Module] = []
        if type(module) is nn.Sequential and isinstance(module[0], Centre | Gate):  # maps a box to a box exactly
            self._before, module = [module[0]], module[1:]
        for layer in module.modules():
            if type(layer) is Conv:  # the same sums, in a form that can be traced
                layer.__class__ = nn.Conv2d  # type: ignore[assignment]
        try:
            with warnings.catch_warnings(), torch.no_grad():
                warnings.simplefilter("ignore")
                self._actions = module(example).shape[1]
                self._bounded = self._library.BoundedModule(module, example, device=example.device)
                self.gaps(box(example, 1 / 255))
        except Exception as error:  # the library has no error type of its own
            raise UnsupportedError(
                f"auto_LiRPA's {method} cannot bound this network ({type(error).__name__}: {error}). "
                "Try --bounds interval."
            ) from error

    def gaps(self, region: Interval) -> Interval:
        """Bounds [B, A, A] on score[i] - score[j]."""
        lower, upper = score_bounds(self._before, region)
        limits = self._library.PerturbationLpNorm(norm=float("inf"), x_L=lower, x_U=upper)
        point = self._library.BoundedTensor((lower + upper) / 2, limits)
        identity = torch.eye(self._actions, device=lower.device)
        distinct = identity == 0
        differences = (identity[:, None] - identity[None])[distinct].repeat(len(lower), 1, 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            least, _ = self._bounded.compute_bounds(x=(point,), C=differences, method=self._method, bound_upper=False)
        lead = lower.new_zeros(len(lower), self._actions, self._actions)
        lead[:, distinct] = least
        return Interval(lead, -lead.transpose(1, 2))
