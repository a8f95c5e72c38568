"""Tensors and NumPy arrays from the stand-ins that their pickles leave."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.zoo.inert.pickles import PERSISTENT, Malformed, StandIn

_STORAGES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
}  # fmt: skip
_NUMBER_TYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"}
_MOST_AXES = 16

Storage = Callable[[StandIn], Tensor]  # from a stand-in for a storage to its values, in one dimension


def storage_type(persistent: StandIn) -> tuple[str, torch.dtype]:
    """The key under which a torch file keeps a storage's bytes, and the type of its values."""
    match persistent.args:
        case (("storage", StandIn(name=name), str(key), *_),) if persistent.name == PERSISTENT:
            return key, _STORAGES.get(name.rpartition(".")[2].removesuffix("Storage"), torch.uint8)
    raise Malformed


def plain_tensor(value: Any) -> StandIn | None:
    """The stand-in for the tensor that `value` is, or that it holds as a Parameter."""
    for _ in range(2):
        if not (isinstance(value, StandIn) and value.args):
            return None
        if value.name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return value
        value = value.args[0] if value.name.startswith("torch._utils._rebuild_parameter") else None
    return None


def as_tensor(tensor: StandIn, storage: Storage) -> Tensor:
    """A view, which takes no memory of its own."""
    match tensor.args:
        case (StandIn() as source, int(offset), tuple(size), tuple(stride), *_) if (
            len(size) == len(stride) <= _MOST_AXES
        ):
            if all(type(number) is int and 0 <= number < 2**40 for number in (offset, *size, *stride)):
                values = storage(source)
                last = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
                if math.prod(max(length, 1) for length in size) < 2**60 and (0 in size or last < len(values)):
                    return values.as_strided(size, stride, 0 if 0 in size else offset)
    raise Malformed


def as_bytes(value: Any) -> bytes:
    match value:
        case bytes() | bytearray():
            return bytes(value)
        case str(text) | StandIn(name="_codecs.encode", args=(str(text), _)):
            return text.encode("latin-1", "replace")
    raise Malformed


def is_array(value: Any) -> bool:
    names = ("multiarray._reconstruct", "numeric._frombuffer")
    return isinstance(value, StandIn) and value.args is not None and value.name.endswith(names)


def as_array(value: Any) -> NDArray[np.float64]:
    """A NumPy array of numbers, or one number."""
    match value:
        case int() | float() if abs(value) < 1e300:
            return np.array(value, np.float64)
        case StandIn(args=(dtype, data)) if value.name.endswith("multiarray.scalar"):
            return _array(data, dtype, (), "C")
        case StandIn(state=(_, shape, dtype, fortran, data)) if value.name.endswith("multiarray._reconstruct"):
            return _array(data, dtype, shape, "F" if fortran is True else "C")
        case StandIn(args=(data, dtype, shape, order, *_)) if value.name.endswith("numeric._frombuffer"):
            return _array(data, dtype, shape, "F" if order == "F" else "C")
    raise Malformed


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> NDArray[np.float64]:
    match dtype, shape:
        case StandIn(args=(str(code), *_), state=(_, "<" | ">" | "|" | "=" as endian, *_)), tuple():
            if code in _NUMBER_TYPES and len(shape) <= _MOST_AXES and all(type(length) is int for length in shape):
                try:
                    return np.frombuffer(as_bytes(data), endian + code).reshape(shape, order=order).astype(np.float64)
                except (ValueError, OverflowError) as error:
                    raise Malformed from error
    raise Malformed
