"""The containers that torch.save writes: a zip, or an older run of pickles followed by raw storages."""

import io
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.inert.pickles import PERSISTENT, Malformed, StandIn, unpickle
from robustbench_rl.zoo.inert.values import as_bytes, storage_type

MAX_CHECKPOINT_BYTES = 1 << 30
_MOST_MEMBERS = 200_000
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError, OverflowError)


class Archive:
    """A zip that cannot unpack past the limit."""

    def __init__(self, content: bytes, name: str) -> None:
        if content.count(b"PK\x01\x02") > _MOST_MEMBERS:
            raise UsageError(f"{name} has more than {_MOST_MEMBERS:,} members. Save only the weights.")
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(content))
        except _ZIP_ERRORS as error:
            raise Malformed from error
        members = self._zip.infolist()
        if sum(member.file_size for member in members) > MAX_CHECKPOINT_BYTES:
            raise UsageError(f"{name} unpacks to more than the 1 GiB limit for checkpoints.")
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise Malformed  # the other methods unpack without a bound
        self.names = self._zip.namelist()

    def read(self, member: str) -> bytes:
        try:
            with self._zip.open(member) as file:
                return file.read(self._zip.getinfo(member).file_size + 1)
        except _ZIP_ERRORS as error:
            raise Malformed from error


def is_zip(content: bytes) -> bool:
    return content.startswith(b"PK")


class TorchFile:
    """`root` is what was saved. Also reads a plain pickle. Raises Malformed."""

    def __init__(self, content: bytes, name: str) -> None:
        self._name, self._storages, self._unpacked = name, dict[object, Tensor](), 0
        self._bytes_of: Callable[[str], bytes]
        self.root: Any = self._read_zip(Archive(content, name)) if is_zip(content) else self._read_pickles(content)

    def storage(self, source: StandIn) -> Tensor:
        if source.name == "torch.storage._load_from_bytes" and source.args:  # in a plain pickle
            return self._storage_within(source.args[0])
        key, dtype = storage_type(source)
        if key not in self._storages:
            data = bytearray(self._bytes_of(key))
            self._storages[key] = (
                torch.frombuffer(data, dtype=torch.uint8) if data else torch.zeros(0, dtype=torch.uint8)
            )
        if len(self._storages[key]) % dtype.itemsize:
            raise Malformed
        return self._storages[key].view(dtype) if len(self._storages[key]) else torch.zeros(0, dtype=dtype)

    def _storage_within(self, packed: Any) -> Tensor:
        if id(packed) not in self._storages:
            content = as_bytes(packed)
            self._unpacked += len(content)
            if is_zip(content) or self._unpacked > MAX_CHECKPOINT_BYTES:
                raise Malformed
            inner = TorchFile(content, self._name)
            if not (isinstance(inner.root, StandIn) and inner.root.name == PERSISTENT):
                raise Malformed
            self._storages[id(packed)] = inner.storage(inner.root)
        return self._storages[id(packed)]

    def _read_zip(self, archive: Archive) -> Any:
        files = {name.partition("/")[2] or name: name for name in archive.names}
        kind = "a TorchScript" if "constants.pkl" in files else None
        if files.keys() & {"archive_format", "serialized_exported_program.json"}:
            kind = "a torch.export"
        if kind:
            raise UsageError(
                f"{self._name} is {kind} program, not a file of tensors, so it was not run. If you trust it, "
                "write a function that loads it, and pass --model file.py:function."
            )
        if "data.pkl" not in files or ("byteorder" in files and archive.read(files["byteorder"]) != b"little"):
            raise Malformed
        self._bytes_of = lambda key: archive.read(files.get(f"data/{key}", ""))
        return unpickle(io.BytesIO(archive.read(files["data.pkl"])))

    def _read_pickles(self, content: bytes) -> Any:
        stream, places = io.BytesIO(content), dict[str, slice]()

        def bytes_of(key: str) -> bytes:
            if key not in places:
                raise Malformed
            return content[places[key]]

        self._bytes_of = bytes_of
        if not (type(first := unpickle(stream)) is int and first == _LEGACY_MAGIC):
            return first
        _version, _system, root, keys = (unpickle(stream) for _ in range(4))
        types = dict(map(storage_type, _storages_in(root)))
        at = stream.tell()
        for key in keys if isinstance(keys, list) else ():
            if not (isinstance(key, str) and key in types):
                raise Malformed
            end = at + 8 + int.from_bytes(content[at : at + 8], "little") * types[key].itemsize
            if end > len(content):
                raise Malformed
            places[key], at = slice(at + 8, end), end
        return root


def _storages_in(root: Any) -> list[StandIn]:
    found, seen, waiting = [], set(), [root]
    while waiting:
        value = waiting.pop()
        if not isinstance(value, StandIn | dict | list | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, StandIn):
            waiting += value.values() if isinstance(value, dict) else value
        elif value.name != PERSISTENT:
            waiting += [value.args, value.state, value.items, value.elements]
        elif value.args and isinstance(value.args[0], tuple) and value.args[0][:1] == ("storage",):
            found.append(value)
    return found
