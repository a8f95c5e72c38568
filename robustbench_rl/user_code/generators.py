"""Giving code that draws from Python's, NumPy's or torch's global generator a stream of its own. Imports no torch."""

import ctypes
import random
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_TWISTER_BYTES = 4 * (624 + 1)  # MT19937's words, and its place among them


class GlobalGenerators:
    """A private state for the global random generators, which is switched in for the length of each `in_use`."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: list[Any] | None = None
        self._untouched: Hashable = None  # its snapshot before any draw

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outside = _take_states()
        if self._states is None:
            _seed(self._seed)
        else:
            _restore(self._states)
        try:
            yield
        finally:
            self._states = _take_states()
            _restore(outside)

    def snapshot(self) -> Hashable:
        """Equal for equal states."""
        return self._seed, _as_bytes(self._states) if self._states else None

    @classmethod
    def restored(cls, snapshot: Any) -> "GlobalGenerators":
        generators = cls(snapshot[0])
        if snapshot[1]:
            python, of_numpy, *of_torch = snapshot[1]
            tensors = [sys.modules["torch"].from_numpy(np.frombuffer(each, np.uint8).copy()) for each in of_torch]
            generators._states = [python, of_numpy, *tensors]
        return generators

    def were_drawn_from(self) -> bool:
        if self._states is None:
            return False
        if self._untouched is None:
            with (twin := GlobalGenerators(self._seed)).in_use():
                pass
            self._untouched = twin.snapshot()
        return self.snapshot() != self._untouched


class _NumpyGenerator:
    """NumPy copies its state word by word, which takes several times as long as a step of a simple game.

    So the words are kept as plain numbers, and are read again only if the generator's memory has changed.
    """

    def __init__(self) -> None:
        self._memory: bytes | None = None
        self._state: Any = None  # the one that was set last

    def take_state(self) -> Any:
        """This may draw, so the caller must set a state afterwards."""
        if self._memory and self._memory == _twister_memory():
            # Normal numbers come in pairs, and the spare one is kept outside that memory. A draw shows it.
            spare = np.random.standard_normal()
            return *self._state[:3], *((1, spare) if self._memory == _twister_memory() else (0, 0.0))
        state: Any = np.random.get_state()
        return (state[0], tuple(state[1].tolist()), *state[2:]) if isinstance(state, tuple) else state

    def set_state(self, state: Any) -> None:
        np.random.set_state(state)
        self._memory, self._state = _twister_memory(), state


def _twister_memory() -> bytes | None:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if type(bits) is np.random.MT19937 else None


_numpy = _NumpyGenerator()


def _torch_generators() -> list[Any]:
    """torch's global generators, or none if torch has not been imported."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def _take_states() -> list[Any]:
    return [random.getstate(), _numpy.take_state(), *(each.get_state() for each in _torch_generators())]


def _restore(states: list[Any]) -> None:
    random.setstate(states[0])
    _numpy.set_state(states[1])
    for generator, state in zip(_torch_generators(), states[2:], strict=False):
        generator.set_state(state)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators():
        generator.manual_seed(seed)


def _as_bytes(states: list[Any]) -> tuple[Any, ...]:
    python, of_numpy, *torch_states = states
    return python, of_numpy, *(state.numpy().tobytes() for state in torch_states)
