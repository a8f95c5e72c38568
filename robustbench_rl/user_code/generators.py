"""Giving code that draws from Python's, NumPy's or torch's global generator a stream of its own. Imports no torch."""

import random
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


class GlobalGenerators:
    """A private state for the global random generators, which is switched in for the length of each `in_use`."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: list[Any] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outside = _states()
        if self._states is None:
            _seed(self._seed)
        else:
            _restore(self._states)
        try:
            yield
        finally:
            self._states = _states()
            _restore(outside)

    def snapshot(self) -> Hashable:
        """Equal for equal states."""
        return self._seed, _as_bytes(self._states) if self._states else None

    @classmethod
    def restored(cls, snapshot: Any) -> "GlobalGenerators":
        generators = cls(snapshot[0])
        if snapshot[1]:
            python, keys, place, *of_torch = snapshot[1]
            tensors = [sys.modules["torch"].from_numpy(np.frombuffer(each, np.uint8).copy()) for each in of_torch]
            generators._states = [python, ("MT19937", np.frombuffer(keys, np.uint32), *place), *tensors]
        return generators

    def were_drawn_from(self) -> bool:
        if self._states is None:
            return False
        untouched = GlobalGenerators(self._seed)
        with untouched.in_use():
            pass
        return _as_bytes(self._states) != _as_bytes(untouched._states or [])


def _torch_generators() -> list[Any]:
    """torch's global generators, or none if torch has not been imported."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def _states() -> list[Any]:
    return [random.getstate(), np.random.get_state(), *(each.get_state() for each in _torch_generators())]


def _restore(states: list[Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    for generator, state in zip(_torch_generators(), states[2:], strict=False):
        generator.set_state(state)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in _torch_generators():
        generator.manual_seed(seed)


def _as_bytes(states: list[Any]) -> tuple[Any, ...]:
    python, (_, keys, *place), *torch_states = states
    return python, keys.tobytes(), tuple(place), *(state.numpy().tobytes() for state in torch_states)
