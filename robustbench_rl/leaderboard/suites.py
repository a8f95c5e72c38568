"""Which attacks a suite held when a game's episodes were played. A folder keeps that, since suites may grow."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from robustbench_rl.schema import bundled_files, read_toml

_FORMAT_1 = {"bcl": ("pgd", "ri-fgsm", "ri-fgsm-multi", "ri-fgsm-multi-t"), "standard": ("lookahead", "square")}


class StoredSuite(NamedTuple):
    env: str
    name: str
    attacks: tuple[str, ...]


@cache
def suites(box_actions: bool = False) -> dict[str, tuple[str, ...]]:
    """The attacks of each bundled suite today, as result files name them."""
    files = {name: read_toml(path, 2) for name, path in bundled_files("attacks").items()}
    key = "box_attacks" if box_actions else "attacks"
    return {name: tuple(suite.get(key, suite["attacks"])) for name, suite in files.items()}


def for_every_game(envs: Iterable[str], stored: Iterable[StoredSuite]) -> list[StoredSuite]:
    """Results that store none for a game are from format 1, or a bare CSV. They get that format's."""
    found = set(stored)
    without = set(envs) - {suite.env for suite in found}
    return sorted(found | {StoredSuite(env, name, attacks) for env in without for name, attacks in _FORMAT_1.items()})
