"""Importing a user's own code, and showing its exceptions as theirs. Imports no torch."""

import ast
import hashlib
import importlib
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from robustbench_rl.errors import RunError, UsageError, unknown
from robustbench_rl.user_code.generators import GlobalGenerators

_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_]\w*)")
_ARGUMENT = re.compile(r":([A-Za-z_]\w*)=")
_RUN_BY_US = "_run_by_robustbench_rl"
_already_run = ContextVar[dict[Path, ModuleType] | None]("already_run", default=None)


def is_reference(text: str) -> bool:
    """Whether it reads as `file.py:name` or `package.module:name`."""
    return _REFERENCE.fullmatch(text) is not None


def is_call(text: str) -> bool:
    """Whether it is a reference, perhaps with arguments: `file.py:name:key=value`."""
    return is_reference(_ARGUMENT.split(text)[0])


def _split_arguments(call: str) -> tuple[str, dict[str, Any]]:
    """A value is read as in Python, or else is text."""
    reference, *parts = _ARGUMENT.split(call)
    arguments: dict[str, Any] = {}
    for key, text in zip(parts[::2], parts[1::2], strict=True):
        if key in arguments:
            raise UsageError(f"{call} gives {key} twice. Keep one.")
        try:
            arguments[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError, RecursionError):
            arguments[key] = text
    return reference, arguments


def portable(call: str) -> str:
    """The reference with its file relative to the working folder, so that a card works on other machines."""
    where = _ARGUMENT.split(call)[0].rsplit(":", 1)[0]
    return f"{Path(os.path.relpath(where)).as_posix()}{call.removeprefix(where)}" if where.endswith(".py") else call


@cache
def is_installed(file: Path) -> bool:
    """Whether it is a library's, ours included."""
    file = file.resolve()
    libraries = Path(os.__file__).resolve().parent, Path(__file__).resolve().parents[1]
    if {"site-packages", "dist-packages"} & set(file.parts) or any(map(file.is_relative_to, libraries)):
        return True
    return any(file.relative_to(folder).parts[0] in _installed_in(folder) for folder in file.parents)


@cache
def _installed_in(folder: Path) -> set[str]:
    """The files and packages that pip has put there, as `pip install --target` does."""
    records = folder.glob("*.dist-info/RECORD") if str(folder) in map(os.path.realpath, sys.path) else ()
    return {re.split("[/,]", line)[0] for record in records for line in record.read_text(errors="replace").splitlines()}


def is_users_module(name: str | None) -> bool:
    top = (name or "builtins").partition(".")[0]
    if top in sys.stdlib_module_names or top == "robustbench_rl":
        return False
    file = getattr(sys.modules.get(name or ""), "__file__", None) or getattr(sys.modules.get(top), "__file__", None)
    return file is None or not is_installed(Path(file).absolute())


@contextmanager
def user_code(what: str, loading: bool = False) -> Iterator[None]:
    """Show an exception as the user's, at the last line of theirs that it passed through."""
    try:
        yield
    except Exception as error:
        if (shown := as_users_error(error, what, loading)) is error:
            raise
        raise shown from error


def as_users_error(error: Exception, what: str, loading: bool = False) -> Exception:
    is_out_of_memory = type(error).__name__ == "OutOfMemoryError"  # the GPU's, which smaller batches may mend
    if isinstance(error, UsageError | RunError) or is_out_of_memory:
        return error
    return (UsageError if loading else RunError)(f"{what} failed{describe_exception(error)}")


def describe_exception(error: BaseException) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith("<frozen")]
    theirs = [each for each in frames if not is_installed(Path(each.filename).absolute())]
    place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
    return f"{place}: {type(error).__name__}" + (f": {error}" if str(error) else "")


@contextmanager
def each_file_run_once() -> Iterator[None]:
    """Within this block, each user's file is run only once. The next request runs it again, as it may be edited."""
    token = _already_run.set({} if _already_run.get() is None else _already_run.get())
    try:
        yield
    finally:
        _already_run.reset(token)


def look_up(reference: str) -> tuple[Any, ModuleType]:
    """What a reference names, and its module."""
    where, name = reference.rsplit(":", 1)
    module = import_module(where)
    if not hasattr(module, name):
        defined = [key for key, item in vars(module).items() if callable(item) and key[0] != "_"]
        raise unknown(f"function in {where}:", name, defined)
    return getattr(module, name), module


def import_module(where: str) -> ModuleType:
    with user_code(where, loading=True):
        if where.endswith(".py"):
            return _run_file(Path(where))
        imported = sys.modules.get(where)
        if "." not in where and Path(f"{where}.py").is_file() and (imported is None or hasattr(imported, _RUN_BY_US)):
            return _run_file(Path(f"{where}.py"))
        _add_to_path(Path.cwd())
        return importlib.import_module(where)


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
    path, already_run = path.resolve(), _already_run.get()
    if already_run and path in already_run:
        return already_run[path]
    _add_to_path(path.parent)  # so that it can import the files beside it
    module = ModuleType(_module_name(path))
    module.__file__ = str(path)
    setattr(module, _RUN_BY_US, True)
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # a worker may not be able to import it
    warnings.filterwarnings("ignore", ".*Overriding environment")  # Gymnasium's, at a later request
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    if already_run is not None:
        already_run[path] = module
    return module


def _module_name(path: Path) -> str:
    """The one that `import` would give it, so that nothing runs it a second time, unless that is another's."""
    name = path.stem
    if name in sys.modules:
        free = hasattr(sys.modules[name], _RUN_BY_US)
    else:
        free = name.isidentifier() and ((found := find_spec(name)) is None or found.origin == str(path))
    return name if free else f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def refuse_untrusted_code(reference: str, card: Path, advice: str) -> None:
    """A card may be a stranger's. So it can name only the user's own code: none that came with it, and no library's."""
    places = _places_of(reference.rsplit(":", 1)[0])
    if not places:
        raise UsageError(f"{card} needs {reference}, which is not here. Run this from the folder it was trained in.")
    if any(place.is_relative_to(card.resolve().parent) or is_installed(place) for place in places):
        raise UsageError(f"{card} names {reference}, which came with it or is a library's, so it was not run. {advice}")


def _places_of(where: str) -> list[Path]:
    """Everywhere that a file or a module could be read from, found without running anything."""
    if where.endswith(".py"):
        return [Path(where).resolve()] if Path(where).is_file() else []
    top, *rest = where.split(".")
    if top in sys.stdlib_module_names:
        return [Path(os.__file__).resolve()]
    roots = [Path(top), Path(f"{top}.py")]
    if not hasattr(sys.modules.get(top), _RUN_BY_US) and (spec := find_spec(top)):
        roots += map(Path, spec.submodule_search_locations or [spec.origin or ""])
    return [root.joinpath(*rest).resolve() for root in roots if root.exists()]


def described(thing: object) -> str:
    """The name of its class, with its plain attributes: `Mine(weight=2)`."""
    plain = [f"{key}={value!r}" for key, value in vars(thing).items() if isinstance(value, int | float | str)]
    return f"{type(thing).__name__}({', '.join(plain)})"


class FactoryResult(NamedTuple):
    value: Any
    name: str
    source_hash: str


def call_factory(call: str, kind: type = object, public_name: str = "") -> FactoryResult:
    reference, arguments = _split_arguments(call)
    # Seeded, so that a factory with untrained layers gives the same agent each time.
    with GlobalGenerators(0).in_use(), user_code(reference, loading=True):
        factory, module = look_up(reference)
        value = factory(**arguments)
    if not isinstance(value, kind):
        wanted = f"robustbench_rl.{public_name or kind.__name__}"
        raise UsageError(f"{reference} gave a {type(value).__name__}. It must be a {wanted}.")
    where, function = reference.rsplit(":", 1)
    source = Path(module.__file__).read_bytes() if module.__file__ else b""
    name = f"{Path(where).stem if where.endswith('.py') else where}:{function}{call.removeprefix(reference)}"
    return FactoryResult(value, name, hashlib.sha256(source).hexdigest())
