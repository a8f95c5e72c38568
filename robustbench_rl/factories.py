"""Calling a user's factory, named as `file.py:factory` or `package.module:factory`."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from robustbench_rl.global_generators import GlobalGenerators
from robustbench_rl.user_code import look_up, user_code


class Made(NamedTuple):
    value: object
    name: str
    source_hash: str


def call_factory(reference: str) -> Made:
    # Seeded, so that a factory with untrained layers gives the same agent each time.
    with GlobalGenerators(0).in_use(), user_code(reference, loading=True):
        factory, module = look_up(reference)
        value = factory()
    where, function = reference.rsplit(":", 1)
    source = Path(module.__file__).read_bytes() if module.__file__ else b""
    name = f"{Path(where).stem if where.endswith('.py') else where}:{function}"
    return Made(value, name, hashlib.sha256(source).hexdigest())
