"""Remembering what was worked out for a frame, since games show the same ones again and again."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

CACHE_ENTRIES = 250_000  # about 70 MB

Value = TypeVar("Value")


def frame_key(obs: NDArray[Any]) -> bytes:
    return hashlib.sha256(obs.tobytes()).digest()


class FrameCache(Generic[Value]):
    """When it is full, the entry that was used longest ago goes."""

    def __init__(self, size: int | None = None) -> None:
        self._entries, self._size = OrderedDict[Hashable, Value](), size or CACHE_ENTRIES

    def get(self, key: Hashable) -> Value | None:
        if (value := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: Value) -> None:
        self._entries[key] = value
        if len(self._entries) > self._size:
            self._entries.popitem(last=False)
