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

_MOST_ENTRIES = 200_000
_MOST_DEPTH = 40
_MOST_SETTINGS = 10_000
_MOST_KEY_LENGTH = 200


class Contents(NamedTuple):
    """What a checkpoint holds. Names are the dotted paths through dicts, lists and modules, as in a state dict."""

    tensors: dict[str, Tensor]
    layers: dict[str, StandIn]  # in a file of whole modules
    root: Any = None
    plain: Mapping[str, Any] = MappingProxyType({})  # text, numbers and other objects, such as saved settings


def check_hash(path: Path, sha256: str) -> None:
    if hashlib.sha256(read_file(path)).hexdigest() != sha256:
        raise UsageError(f"{path} is cut off or changed: its SHA-256 is not the one on its card. Copy it again.")


def read_file(path: Path) -> bytes:
    """A checkpoint's bytes, if it is a file of an acceptable size."""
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
    """The tensors of a file that holds one state dict."""
    return checked(read_contents(read_file(path), str(path)).tensors, path)


def checked(tensors: Mapping[str, Tensor], name: object, infinity_allowed: bool = False) -> dict[str, Tensor]:
    """Refuses tensors that are too large or not finite. Call it on those that will be used, not on a whole file."""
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
    """The arrays of numbers in an .npz file."""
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
    """The named parts of a container or a module. Other objects, such as optimisers and games, are not opened."""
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


_IN_TORCH = "Write its network as a torch module, and pass --model file.py:Class"
_BY_NPZ = f"{_IN_TORCH} --weights FILE.npz, which numpy.savez writes from its arrays under the module's names"
_MSGPACK_MAPS = range(0x81, 0x90)  # the first byte of a small one. A pickle starts with 0x80, or with text.


def refuse_other_file(content: bytes, name: str) -> None:
    suffix = Path(name).suffix.lower()
    if suffix == ".safetensors":
        return
    if suffix == ".onnx" or (content[:1] == b"\x08" and content[2:3] in (b"\x12", b"\x3a")):
        raise UsageError(
            f"{name} is an ONNX model, which gives no gradients. {_BY_NPZ}. onnx.numpy_helper.to_array reads each of "
            "its graph's initializers."
        )
    if suffix == ".msgpack" or (content[0] in _MSGPACK_MAPS and 0xA1 <= content[1:2].ljust(1)[0] <= 0xBF):
        raise UsageError(f"{name} holds Flax parameters, for JAX. {_BY_NPZ}. Transpose each kernel.")
    if suffix in (".keras", ".h5") or content.startswith(b"\x89HDF"):
        raise UsageError(f"{name} is a Keras model. {_BY_NPZ}. Transpose each kernel.")


def refuse_other_pickle(root: Any, name: str) -> None:
    if isinstance(root, dict) and {"torch", "config", "version"} <= root.keys():
        raise UsageError(
            f"{name} is a d3rlpy model, whose scalers and encoders its weights do not describe. If you trust it, write "
            "a function that calls d3rlpy.load_learnable and returns a module from observations to scores. "
            "Pass that with --model file.py:function."
        )


def refuse_rllib_state(root: Any, name: str) -> None:
    if isinstance(root, dict) and ("weights" in root or Path(name).name == "module_state.pkl"):
        raise _rllib(name, name)


def refuse_other_folder(folder: Path) -> None:
    if any((folder / name).exists() for name in ("rllib_checkpoint.json", "algorithm_state.pkl", "policy_state.pkl")):
        states = sorted([*folder.rglob("policy_state.pkl"), *folder.rglob("module_state.pkl")])
        raise _rllib(folder, states[0] if states else "its policy_state.pkl")
    if any(
        next(folder.glob(f"{below}_*METADATA"), None) or next(folder.glob(f"{below}checkpoint"), None)
        for below in ("", "*/")
    ):
        raise UsageError(f"{folder} is a Flax (Orbax) or TensorFlow checkpoint. {_BY_NPZ}. Transpose each kernel.")
    if (folder / "params.json").exists() and next(folder.glob("*.d3"), None):
        raise UsageError(f"{folder} is a d3rlpy log folder. Name one of its .d3 files.")


def _rllib(name: object, weights: object) -> UsageError:
    return UsageError(
        f"{name} is an RLlib checkpoint, whose weights do not say what its network computes. "
        f"{_IN_TORCH} --weights {weights}"
    )
