"""Picking one network's weights out of a file, and loading them into a user's module."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.checkpoints import checked, read_contents, read_file, reading, under
from robustbench_rl.zoo.inert.torch_files import Archive, is_zip
from robustbench_rl.zoo.saved_settings import refuse_statistics

_WRAPPERS = re.compile(r"(^|(?<=\.))_orig_mod\.")  # torch.compile adds it, at any depth
_COPIES = re.compile(r"target|tgt|(?<![a-z])(old|lagging)(?![a-z])", re.IGNORECASE)
_USUAL = ("model_state_dict.", "state_dict.")


def unwrapped(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_WRAPPERS.sub("", key): value for key, value in named.items()}


def prefixes_before(key: str, names: Iterable[str]) -> list[str]:
    return [name.removesuffix(key) for name in names if name == key or name.endswith(f".{key}")]


def only_network(prefixes: list[str], tensors: Mapping[str, Tensor], source: object) -> str:
    """The one that is meant, of several networks in a file. A target network never is."""
    prefixes = [prefix for prefix in prefixes if prefix.startswith(_USUAL)] or prefixes
    prefixes = [prefix for prefix in prefixes if not _COPIES.search(prefix)] or prefixes
    first = under(prefixes[0], tensors)
    for other in prefixes[1:]:
        second = checked(under(other, tensors), source)
        if first.keys() != second.keys() or not all(torch.equal(first[key], second[key]) for key in first):
            raise UsageError(
                f"{source} holds several networks, under '{prefixes[0][:-1]}' and '{other[:-1]}'. "
                "Save the state_dict() of the one to evaluate."
            )
    return prefixes[0]


def load_weights(module: nn.Module, path: Path, may_drop_statistics: bool) -> None:
    """Every entry of the module's state dict must be there, under one prefix."""
    content = read_file(path)
    with reading(path):
        if is_zip(content) and "policy.pth" in (archive := Archive(content, str(path))).names:
            content = archive.read("policy.pth")
    contents = read_contents(content, str(path))
    tensors, own = unwrapped(contents.tensors), module.state_dict()
    names = dict(zip(unwrapped(own), own, strict=True))
    if not names:
        raise UsageError("The factory's module has no weights to load. Leave out --weights.")
    candidates = prefixes_before(next(iter(names)), tensors)
    complete = [prefix for prefix in candidates if all(prefix + name in tensors for name in names)]
    fitting = [
        prefix for prefix in complete if all(tensors[prefix + name].shape == own[names[name]].shape for name in names)
    ]
    complete = fitting or complete
    if not complete:
        lacking = next(name for name in names if not candidates or candidates[0] + name not in tensors)
        raise UsageError(
            f"{path} has no {lacking}, which the factory's module needs. Its first key is {next(iter(tensors))}."
        )
    prefix = only_network(complete, tensors, path)
    found = under(prefix, tensors)
    layers = {name.rpartition(".")[0].split(".")[0] for name in names} - {""}
    if unused := [name for name in found if name not in names and name.split(".")[0] in layers]:
        raise UsageError(f"{path} also has {unused[0]}, so it is from another network than the factory's.")
    for name, key in names.items():
        if found[name].shape != own[key].shape:
            shapes = tuple(found[name].shape), tuple(own[key].shape)
            raise UsageError(f"{name} has the shape {shapes[0]} in {path}, but {shapes[1]} in the factory's module.")
    module.load_state_dict(checked({key: found[name] for name, key in names.items()}, path, infinity_allowed=True))
    if not may_drop_statistics:
        refuse_statistics(contents._replace(tensors=tensors), {prefix + name for name in names}, path, module.eval())
