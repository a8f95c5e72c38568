"""Reading a user's module on vectors as a list of layers, if its `forward` only applies one after another."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from robustbench_rl.networks.layers import Centre, Rearrange

# By the name of a function or of a tensor's method. Each takes the same further arguments as its layer.
_LAYERS = {
    "relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU, "mish": nn.Mish, "softplus": nn.Softplus, "clamp": nn.Hardtanh, "clip": nn.Hardtanh,
}  # fmt: skip
_UNCHANGED = {"float", "clone", "contiguous", "flatten", "view", "reshape"}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "truediv": operator.truediv}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) in (Centre, Rearrange) or super().is_leaf_module(m, module_qualified_name)


def layers_of(module: nn.Module, inputs: int) -> list[nn.Module]:
    """Tracing leaves things behind on the module, and may raise anything. The caller must check the layers' output."""
    root = nn.Sequential(module)
    nodes = list(_Tracer().trace(root).nodes)
    node, path = nodes[-1].args[0], list[fx.Node]()
    while node.op != "placeholder":
        path.insert(0, node)
        (node,) = (
            [node.args[0]] if _name(node) in _UNCHANGED else [n for n in node.all_input_nodes if n.op != "get_attr"]
        )
    if any(_may_overwrite(node, root) for node in nodes if node not in path):
        raise ValueError("a step beside the line may change a tensor on it")
    layers = []
    for node in path:
        layers.append(layer := _layer_for(node, root, inputs))
        inputs = getattr(layer, "out_features", inputs)
    return layers


def _name(node: fx.Node) -> str:
    return "" if node.op == "call_module" else str(getattr(node.target, "__name__", node.target))


def _may_overwrite(node: fx.Node, root: nn.Module) -> bool:
    if node.op == "call_module":
        return getattr(root.get_submodule(str(node.target)), "inplace", False)
    writes = _name(node).endswith("_") or _name(node) == "setitem" or node.kwargs.get("inplace") or "out" in node.kwargs
    return node.op.startswith("call") and bool(writes)


def _layer_for(node: fx.Node, root: nn.Module, width: int) -> nn.Module:
    if node.op == "call_module":
        return root.get_submodule(str(node.target))
    if (name := _name(node)) in _UNCHANGED:
        return nn.Identity()
    if name not in _ARITHMETIC:
        return _LAYERS[name](*node.args[1:], **node.kwargs)
    if name == "truediv" and isinstance(divisor := node.args[1], fx.Node) and divisor.op != "get_attr":
        raise ValueError("the divisor depends on the observation")

    def result_at(value: float) -> Tensor:
        def evaluated(source: fx.Node) -> Any:
            is_constant = source.op == "get_attr"
            return (
                operator.attrgetter(str(source.target))(root) if is_constant else torch.full((width,), value).double()
            )

        return _ARITHMETIC[name](*fx.node.map_arg(node.args, evaluated)).flatten()

    affine = Centre((width,))
    affine.shift, affine.scale = result_at(0.0), result_at(1.0) - result_at(0.0)
    return affine
