"""Finding the weights in a file, however they were saved, without running anything in it."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.inert import torch_files
from robustbench_rl.zoo.inert.pickles import MOST_OPCODES, PERSISTENT, Malformed, StandIn, TooComplex
from robustbench_rl.zoo.inert.torch_files import Archive, TorchFile
from robustbench_rl.zoo.inert.values import as_array, as_tensor, is_array, plain_tensor
from robustbench_rl.zoo.other_formats import refuse_other_file, refuse_other_pickle

_MOST_ENTRIES = 200_000
_MOST_DEPTH = 40
_MOST_SETTINGS = 10_000
_MOST_KEY_LENGTH = 200


class Contents(NamedTuple):
    """Names are the dotted paths through dicts, lists and modules, as in a state dict."""

    tensors: dict[str, Tensor]
    layers: dict[str, StandIn]  # in a file of whole modules
    root: Any = None
    plain: Mapping[str, Any] = MappingProxyType({})  # text, numbers and other objects, such as saved settings


def check_hash(path: Path, sha256: str) -> None:
    if hashlib.sha256(read_file(path)).hexdigest() != sha256:
        raise UsageError(f"{path} is cut off or changed: its SHA-256 is not the one on its card. Copy it again.")


def read_file(path: Path) -> bytes:
    """After the checks that every checkpoint must pass."""
    try:
        if not path.is_file() and path.exists():
            raise UsageError(f"{path} is not a file. Name the checkpoint itself.")
        if (size := path.stat().st_size) == 0:
            raise UsageError(f"{path} is empty. Copy or download it again.")
        if size > torch_files.MAX_CHECKPOINT_BYTES:
            raise UsageError(f"{path} is larger than the 1 GiB limit for checkpoints. Save only the weights.")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except TooComplex:
        raise UsageError(
            f"{name} is past the limits for a checkpoint: {MOST_OPCODES:,} pickled items, {_MOST_ENTRIES:,} entries. "
            "Save only the weights."
        ) from None
    except (Malformed, safetensors.SafetensorError):
        raise UsageError(f"{name} is cut off, damaged or not a checkpoint. Copy or download it again.") from None


def read_contents(content: bytes, name: str) -> Contents:
    with reading(name):
        refuse_other_file(content, name)
        if name.lower().endswith(".safetensors"):
            found = Contents(safetensors.torch.load(content), {})
        elif name.lower().endswith(".npz"):
            found = Contents(_arrays_in(Archive(content, name)), {})
        else:
            found = _flattened(TorchFile(content, name))
    refuse_other_pickle(found.root, name)
    if not found.tensors:
        raise UsageError(f"{name} holds no weights. Save the network's state_dict().")
    return found


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Of a file that holds one state dict."""
    return checked(read_contents(read_file(path), str(path)).tensors, path)


def checked(tensors: Mapping[str, Tensor], name: object, infinity_allowed: bool = False) -> dict[str, Tensor]:
    """For the tensors that will be used. The rest of a file may hold anything."""
    if sum(value.numel() for value in tensors.values()) * 4 > torch_files.MAX_CHECKPOINT_BYTES:
        raise UsageError(f"{name} unpacks to more than the 1 GiB limit for checkpoints.")
    for key, value in tensors.items():
        values = value.float() if value.dtype.itemsize == 1 else value
        if (torch.isnan(values) if infinity_allowed else ~values.isfinite()).any():
            raise UsageError(f"{name} has NaN or infinity in {key}. Its training diverged; use an earlier checkpoint.")
    return dict(tensors)


def under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in named.items() if key.startswith(prefix)}


def _arrays_in(archive: Archive) -> dict[str, Tensor]:
    """Those of numbers."""
    found = {}
    for member in archive.names:
        with suppress(ValueError, TypeError, EOFError, MemoryError):
            found[member.removesuffix(".npy")] = torch.tensor(np.load(io.BytesIO(archive.read(member))))
    return found


def _flattened(file: TorchFile) -> Contents:
    plain, arrays = dict[str, Any](), dict[int, Tensor]()
    found, entries, array_bytes = Contents({}, {}, file.root, plain), 0, 0
    waiting: list[tuple[str, Any, tuple[int, ...]]] = [("", file.root, ())]
    while waiting:
        path, value, above = waiting.pop()
        if tensor := plain_tensor(value):
            found.tensors[path[:-1]] = as_tensor(tensor, file.storage)
            continue
        if is_array(value):
            if id(value) not in arrays:
                with suppress(Malformed):  # it may hold text or objects
                    arrays[id(value)] = torch.from_numpy(as_array(value))
                    array_bytes += arrays[id(value)].nbytes
            if array_bytes > 2 * torch_files.MAX_CHECKPOINT_BYTES:
                raise TooComplex
            found.tensors.update({path[:-1]: arrays[id(value)]} if id(value) in arrays else {})
            continue
        if id(value) in above or len(above) > _MOST_DEPTH or len(path) > 5 * _MOST_KEY_LENGTH:
            continue
        if isinstance(value, StandIn) and isinstance(value.attributes.get("_modules"), dict):
            found.layers[path[:-1]] = value
        elif isinstance(value, StandIn) or (isinstance(value, list | tuple) and value and isinstance(value[0], float)):
            plain[path[:-1]] = value
        children = _children(value)
        if (entries := entries + len(children) // 10) > _MOST_ENTRIES:  # numbers and text cost little
            raise TooComplex
        for key, child in reversed(children):
            if isinstance(child, StandIn | dict | list | tuple) and isinstance(key, str | int):
                waiting.append((f"{path}{str(key)[:_MOST_KEY_LENGTH]}.", child, (*above, id(value))))
                entries += 1
            elif isinstance(key, str) and len(plain) < _MOST_SETTINGS:
                plain[f"{path}{key[:_MOST_KEY_LENGTH]}"] = child
    return found


def _children(value: Any) -> list[tuple[Any, Any]]:
    """Of other objects than modules, such as optimisers and games, nothing is wanted."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if not isinstance(value, StandIn) or value.name == PERSISTENT:
        return []
    if value.name.endswith(("Namespace", "Args", "Config")):  # a script's settings
        return list(value.attributes.items())
    held = (value.attributes.get(name) for name in ("_parameters", "_buffers", "_modules"))
    return [*value.items.items(), *(pair for part in held if isinstance(part, dict) for pair in part.items())]
