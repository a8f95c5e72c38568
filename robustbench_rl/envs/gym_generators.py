"""The random generators that a Gymnasium game and its wrappers hold, so that they can be seeded in mid-episode."""

import random
import sys
from types import ModuleType
from typing import Any

import numpy as np

from robustbench_rl.seeds import derive

_MOST_OBJECTS = 20_000
_LONGEST_COLLECTION = 1000


def generators_in(game: object) -> list[Any]:
    """The NumPy, Python and torch generators that can be reached through the game's attributes, nearest first."""
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, random.Random, *([torch.Generator] if torch else []))
    found, reached, seen = [], [game], {id(game)}
    for thing in reached:  # which grows meanwhile
        if isinstance(thing, kinds):
            found.append(thing)
        elif len(reached) < _MOST_OBJECTS:
            new = {id(part): part for part in _parts_of(thing) if id(part) not in seen}
            reached += new.values()
            seen |= new.keys()
    return found


def _parts_of(thing: object) -> list[object]:
    if isinstance(thing, dict | list | tuple):
        return list(thing.values() if isinstance(thing, dict) else thing)[:_LONGEST_COLLECTION]
    if isinstance(thing, type | ModuleType):
        return []
    return list(getattr(thing, "__dict__", {}).values())


def reseed(generators: list[Any], seed: int) -> None:
    """Seed the generators in place, since the game may hold each under several names."""
    for number, generator in enumerate(generators):
        own = derive(seed, number)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(own % 2**32)
        else:
            generator.manual_seed(own)


def states_of(generators: list[Any]) -> list[str]:
    """Each generator's state as text, which changes with every draw."""
    return [_state_of(generator) for generator in generators]


def _state_of(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return repr(generator.get_state())
    return repr(generator.getstate() if isinstance(generator, random.Random) else generator.get_state().tolist())
