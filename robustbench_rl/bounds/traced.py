"""Interval bounds for a module with a `forward` of its own, through the graph that torch.fx traces from it."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from robustbench_rl.bounds.interval import (
    Bounds,
    Interval,
    carried,
    gap_bounds,
    gaps_between,
    knows,
    refuse_hooks,
    rule_for,
    sharing_weights,
)
from robustbench_rl.errors import UnsupportedError

Rule = Callable[..., Any]  # takes the operation, then its arguments, of which some are Intervals


def _ends(value: Any) -> tuple[Any, Any]:
    return value if isinstance(value, Interval) else (value, value)


def _rising(operation: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Interval:
    """The rule for an operation whose outputs never fall when an input rises."""

    if "inplace" in kwargs:
        kwargs["inplace"] = False
    return Interval(*(operation(*_at_end(args, end), **_at_end(kwargs, end)) for end in (0, 1)))


def _at_end(value: Any, end: int) -> Any:
    """Arguments with each Interval among them replaced by its lower (0) or upper (1) end."""
    if isinstance(value, dict):
        return {key: _at_end(item, end) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, Interval | torch.Size):
        items = [_at_end(item, end) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return _ends(value)[end]


def _subtract(operation: Any, left: Any, right: Any) -> Interval:
    return Interval(_ends(left)[0] - _ends(right)[1], _ends(left)[1] - _ends(right)[0])


def _multiply(operation: Callable[[Any, Any], Tensor], left: Any, right: Any) -> Interval:
    corners = torch.stack([operation(a, b) for a in _ends(left) for b in _ends(right)])
    return Interval(corners.amin(0), corners.amax(0))


def _divide(operation: Callable[[Any, Any], Tensor], left: Any, right: Any) -> Interval:
    if isinstance(right, Interval):
        raise TypeError("the divisor depends on the observation")
    return _multiply(operation, left, right)


def _add(operation: Any, left: Any, right: Any) -> Interval:
    return _rising(operation, left, right)  # takes no `alpha`, which may be negative


def _negate(operation: Any, value: Interval) -> Interval:
    return Interval(-value.upper, -value.lower)


def _rising_unless_set(operation: Callable[..., Tensor], value: Interval, *args: Any, **kwargs: Any) -> Interval:
    """The rule for an activation that rises unless its slope or factor is negative."""
    if any(not isinstance(each, int | float) or each < 0 for each in (*args, *kwargs.values())):
        raise TypeError("it may fall")
    return _rising(operation, value, *args, **kwargs)


def _affine(rule: Rule) -> Rule:
    """For an operation that reorders one argument, or scales or shifts it by constants."""

    def keeping_an_ellipsoid(operation: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Interval:
        after: Interval = rule(operation, *args, **kwargs)
        varying = [each for each in (*args, *kwargs.values()) if isinstance(each, Interval)]

        def at(values: Tensor) -> Tensor:
            return operation(*(values if each is varying[0] else each for each in args), **kwargs)

        is_simple = len(varying) == 1 and any(each is varying[0] for each in args)
        return carried(at, varying[0], after) if is_simple else after

    return keeping_an_ellipsoid


def _shape(operation: Callable[..., Any], value: Interval, *args: Any) -> Any:
    if operation is getattr and args[0] not in ("shape", "ndim", "device", "dtype"):
        raise TypeError(f"it reads .{args[0]}")
    return operation(value.lower, *args)


# By function, or by the name of a tensor's method.
_RULES: dict[Any, Rule] = {
    **dict.fromkeys((F.relu, F.dropout, torch.relu, F.tanh, torch.tanh, F.sigmoid, torch.sigmoid), _rising),
    **dict.fromkeys((F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d, F.pad), _rising),
    **dict.fromkeys((torch.cat, torch.mean, torch.sum, operator.getitem), _rising),
    **dict.fromkeys(("relu", "tanh", "sigmoid", "mean", "sum", "amax"), _rising),
    **dict.fromkeys((torch.flatten, torch.reshape, "float", "contiguous", "clone"), _affine(_rising)),
    **dict.fromkeys(("view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze"), _affine(_rising)),
    **dict.fromkeys(("expand", "expand_as", torch.exp, "exp", torch.log, "log", torch.clamp, "clamp"), _rising),
    **dict.fromkeys((F.leaky_relu, F.elu), _rising_unless_set),
    **dict.fromkeys((operator.neg, torch.neg, "neg"), _negate),
    **dict.fromkeys((operator.add, torch.add, "add"), _affine(_add)),
    **dict.fromkeys((operator.sub, torch.sub, "sub"), _affine(_subtract)),
    **dict.fromkeys((operator.mul, torch.mul, "mul"), _affine(_multiply)),
    **dict.fromkeys((operator.truediv, torch.div, "div"), _affine(_divide)),
    **dict.fromkeys((getattr, "size", "dim"), _shape),
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if type(m) is nn.Softmax:  # traced through, since a final one is passed over
            return False
        return (knows(m) and type(m) is not nn.Sequential) or super().is_leaf_module(m, module_qualified_name)


class TracedBounds(Bounds):
    """Interval bounds on a traced graph. Each call reads the module's weights, so they stay valid as it is trained."""

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        refuse_hooks(module)
        self._root = nn.Sequential(sharing_weights(module))  # tracing leaves things behind on a module
        try:
            self._nodes = list(_Tracer().trace(self._root).nodes)
            self.check_against(module, example, type(module).__name__)
        except UnsupportedError:
            raise
        except Exception as error:  # the user's code runs on stand-ins, and may fail in any way
            raise UnsupportedError(
                f"Interval bounds cannot follow the forward method of {type(module).__name__} ({error})."
            ) from None

    def scores(self, region: Interval) -> Interval:
        ends = self._bound(self._nodes[-1].args[0], region)
        return Interval(*(end.reshape(len(region.lower), -1) for end in ends))  # it may have squeezed a batch of one

    def gaps(self, region: Interval) -> Interval:
        last = self._nodes[-1].args[0]
        if last.op == "call_module" and type(layer := self._root.get_submodule(last.target)) is nn.Linear:
            return gap_bounds([layer], self._bound(last.all_input_nodes[0], region))
        return gaps_between(self.scores(region))

    def _bound(self, wanted: fx.Node, region: Interval) -> Interval:
        values: dict[fx.Node, Any] = {}
        for node in self._nodes:
            values[node] = region if node.op == "placeholder" else self._evaluate(node, values)
            if node is wanted:
                break
        found = values[wanted]
        return found if isinstance(found, Interval) else Interval(found, found)

    def _evaluate(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """An Interval, or a plain value where the observation plays no part."""
        target: Any = node.target
        if node.op == "get_attr":
            return operator.attrgetter(target)(self._root)
        args: Any = fx.node.map_arg(node.args, values.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
        varies = any(isinstance(values[source], Interval) for source in node.all_input_nodes)
        if node.op == "call_module":
            layer = self._root.get_submodule(target)
            self._refuse_overwriting(node, getattr(layer, "inplace", False), type(layer).__name__)
            return rule_for(layer)(layer, values[node.all_input_nodes[0]]) if varies else layer(*args, **kwargs)
        name, operation = (target, getattr(Tensor, target)) if node.op == "call_method" else (target.__name__, target)
        self._refuse_overwriting(node, kwargs.get("inplace", False), name)
        if not varies:
            return operation(*args, **kwargs)
        try:
            return _RULES[target](operation, *args, **kwargs)
        except (KeyError, TypeError):
            raise UnsupportedError(f"Interval bounds cannot pass through the operation {name}.") from None

    @staticmethod
    def _refuse_overwriting(node: fx.Node, in_place: bool, name: str) -> None:
        """The graph would show the other readers the value from before."""
        if in_place and len(node.all_input_nodes[0].users) > 1:
            raise UnsupportedError(f"Interval bounds cannot follow the in-place {name}, whose input is used again.")
