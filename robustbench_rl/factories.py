"""Running a user's own code, named as `file.py:factory` or `package.module:factory`."""

import hashlib
import importlib
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import cloudpickle
import torch

from robustbench_rl.errors import RunError, UsageError, unknown

_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_]\w*)")


class Made(NamedTuple):
    value: object
    name: str
    source_hash: str


def is_factory(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def call_factory(reference: str) -> Made:
    where, function = reference.rsplit(":", 1)
    try:
        # Seeded, so that a factory with untrained layers gives the same agent each time.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module = _run_file(Path(where)) if where.endswith(".py") else _import(where)
            if not hasattr(module, function):
                defined = [name for name, item in vars(module).items() if callable(item) and name[0] != "_"]
                raise unknown(f"function in {where}:", function, defined)
            value = getattr(module, function)()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{reference} failed with {type(error).__name__}: {error}") from error
    source = Path(module.__file__).read_bytes() if module.__file__ else b""
    name = f"{Path(where).stem if where.endswith('.py') else where}:{function}"
    return Made(value, name, hashlib.sha256(source).hexdigest())


@contextmanager
def user_code(what: str, theirs: bool = True) -> Iterator[None]:
    """Show an exception as the user's, with the first line outside this package that it passed through."""
    try:
        yield
    except (UsageError, RunError):
        raise
    except Exception as error:
        if not theirs:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        outside = (frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parent))
        place = next((f" at {frame.filename}, line {frame.lineno}" for frame in outside), "")
        raise RunError(f"{what} failed{place}: {type(error).__name__}: {error}") from error


def _import(name: str) -> ModuleType:
    _add_to_path(Path.cwd())
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
    path = path.resolve()
    _add_to_path(path.parent)  # so that it can import the files beside it
    module = ModuleType(f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it by that name
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
