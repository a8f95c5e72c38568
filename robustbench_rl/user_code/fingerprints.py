"""Noticing that a policy, an attack, a game or other code no longer does what it did. Imports no torch."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from importlib import metadata
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robustbench_rl.user_code.imports import is_users_module

# `code` hashes the user's code and settings, and is comparable under the same `versions`. `probe` sums up what it did
# on fixed inputs, and is comparable to within `tolerance`, since machines round differently.
Fingerprint = dict[str, Any]

_PROBE_SIZE = 8
_MOST_DEPTH, _MOST_PARTS = 60, 200_000
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Enum, PurePath)
_NOT_BEHAVIOUR = {"training", "np_random", "_np_random", "_np_random_seed", "_abc_impl", "__slotnames__"}
_CLASS_TRIVIA = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__firstlineno__"}


def fingerprint(thing: object, probe: ArrayLike | None = None, tolerance: float = 1e-3) -> Fingerprint:
    """A fingerprint of the code and settings of `thing`. Take it before `thing` is used, which may change it."""
    return with_probe({"versions": _versions(), "code": code_hash(thing)}, probe, tolerance)


@cache
def _versions() -> str:
    """The versions on which bytecode, and the attributes of layers and wrappers, depend."""
    libraries = (f"{name} {metadata.version(name)}" for name in ("torch", "gymnasium"))
    return ", ".join([f"python {sys.version_info.major}.{sys.version_info.minor}", *libraries])


def with_probe(found: Fingerprint, probe: ArrayLike | None, tolerance: float = 1e-3) -> Fingerprint:
    if probe is None:
        return found
    values = np.nan_to_num(np.asarray(probe, np.float64).ravel(), posinf=0, neginf=0).clip(-1e100, 1e100)
    # The size of the values, then some fixed random directions, which any change is all but sure to show in.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBE_SIZE - 1, len(values)))
    summary = [np.linalg.norm(values), *(signs @ values)]
    return found | {"probe": [float(f"{value:.7g}") for value in summary], "tolerance": tolerance}


def change_between(old: Fingerprint | None, new: Fingerprint | None) -> str | None:
    """How two fingerprints differ, in words. None if they do not, or if either is missing."""
    if not (old and new):
        return None
    if "probe" in old and "probe" in new and old.get("rounding") == new.get("rounding"):
        room = old["tolerance"] * max(old["probe"][0], new["probe"][0])
        if not np.allclose(old["probe"], new["probe"], rtol=0, atol=room):
            return "it behaves differently on the same inputs"
    if "code" in old and old["versions"] == new.get("versions") and old["code"] != new["code"]:
        return "its code or its settings have changed"
    return None


def is_same_behaviour(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    """Whether both were probed, and gave the very same outputs."""
    return bool(first and second and any(first.get("probe", ())) and first["probe"] == second.get("probe"))


def changes_between(old: Mapping[Any, Fingerprint], new: Mapping[Any, Fingerprint]) -> list[str]:
    return [f"{name}: {change}" for name in new if (change := change_between(old.get(name), new[name]))]


def code_hash(thing: object) -> str:
    """A hash of its attributes, and of all the user's code and values that its code refers to, in any file."""
    digest = hashlib.sha256()
    for _, part in zip(range(_MOST_PARTS), _parts(thing, {}, 0), strict=False):
        digest.update(part if isinstance(part, bytes) else part.encode(errors="replace"))
        digest.update(b"\0")
    return digest.hexdigest()[:16]


def _parts(thing: Any, seen: dict[int, object], depth: int) -> Iterator[str | bytes]:
    if isinstance(thing, _PLAIN):
        yield hex(thing) if type(thing) is int else repr(thing)
    elif id(thing) not in seen and depth < _MOST_DEPTH:
        seen[id(thing)] = thing  # held, so that its id is not given to another
        label, children = _label_and_parts(thing)
        yield label
        for child in children:
            yield from _parts(child, seen, depth + 1)


def _label_and_parts(thing: Any) -> tuple[str | bytes, Iterable[object]]:
    """What a thing is, and what else it depends on."""
    if isinstance(thing, np.ndarray | np.generic):
        return b"" if thing.dtype.hasobject else thing.tobytes(), ()
    if hasattr(type(thing), "is_leaf"):  # a tensor; one that was computed is only a leftover of some call
        return "tensor", [_as_array(thing)] if thing.is_leaf else ()
    if isinstance(thing, dict):
        return "dict", [item for pair in thing.items() for item in pair]
    if isinstance(thing, list | tuple):
        return "sequence", thing
    if isinstance(thing, set | frozenset):
        return "set", sorted(repr(item) for item in thing if isinstance(item, _PLAIN))
    if isinstance(thing, CodeType):
        return thing.co_code, (*thing.co_names, *thing.co_consts)
    if isinstance(thing, partial):
        return "partial", (thing.func, thing.args, thing.keywords)
    if isinstance(thing, MethodType):
        return "method", (thing.__func__, thing.__self__)
    if isinstance(thing, staticmethod | classmethod):
        return "method", [thing.__func__]
    if isinstance(thing, property):
        return "property", [thing.fget]
    if isinstance(thing, FunctionType):
        return thing.__name__, _used_by(thing) if is_users_module(thing.__module__) else _wrapped_by(thing)
    if isinstance(thing, type):
        members = {name: item for name, item in vars(thing).items() if name not in _CLASS_TRIVIA | _NOT_BEHAVIOUR}
        return thing.__name__, (*thing.__bases__, members) if is_users_module(_module_of(thing)) else ()
    if isinstance(thing, ModuleType):
        return "module", ()
    return getattr(thing, "__name__", "") if _module_of(type(thing)) == "builtins" else "", _attributes_of(thing)


def _attributes_of(thing: Any) -> list[object]:
    """The attributes to hash: all those of a user's object, but only the settings and parts of a library's."""
    kind, state = type(thing), _state_of(thing)
    attributes = {name: value for name, value in state.items() if name not in _NOT_BEHAVIOUR}
    if is_users_module(_module_of(kind)) or isinstance(thing, SimpleNamespace) or kind.__name__ == "Namespace":
        return [kind, attributes]
    if "_modules" in state:
        held = ("_modules", "_parameters", "_buffers")
        settings = {name: value for name, value in attributes.items() if name[0] != "_" and _is_setting(value)}
        if kind.__module__.startswith("robustbench_rl."):  # a later release may name them otherwise
            settings = {}
        hooks = [[*state.get(name, {}).values()] for name in ("_forward_hooks", "_forward_pre_hooks")]
        return [settings, *(dict(state[name].items()) for name in held), *hooks]
    if hasattr(kind, "unwrapped"):  # a game or a wrapper
        return [kind, {name: value for name, value in attributes.items() if name == "env" or _is_setting(value)}]
    return [kind, *_wrapped_by(thing)]


def _module_of(kind: type) -> str:
    """The name of a class's module. Some classes of C extensions have none."""
    return getattr(kind, "__module__", None) or "builtins"


def _state_of(thing: object) -> Mapping[str, Any]:
    """Their objects may also answer a question for an attribute with any error."""
    try:
        return vars(thing)
    except Exception:
        return {}


def _is_setting(value: object) -> bool:
    return isinstance(value, (*_PLAIN, tuple, FunctionType, MethodType, partial)) or is_users_module(
        _module_of(type(value))
    )


def _wrapped_by(decorator: object) -> list[object]:
    return [inner] if (inner := _state_of(decorator).get("__wrapped__")) else []


def _used_by(function: FunctionType) -> list[object]:
    names = _names_in(function.__code__)
    used: list[object] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # not yet given a value
            continue
    # Modules that it imports for itself are among its names too.
    spaces = [
        function.__globals__,
        *(vars(sys.modules[name]) for name in names if name in sys.modules and is_users_module(name)),
    ]
    for space in spaces:
        for value in (space[name] for name in names if name in space):
            if not isinstance(value, ModuleType):
                used.append(value)
            elif is_users_module(value.__name__) and not any(vars(value) is known for known in spaces):
                spaces.append(vars(value))
    return used


def _names_in(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return [name for name in dict.fromkeys([*code.co_names, *inner]) if not name.startswith("__")]


def _as_array(tensor: Any) -> object:
    try:
        return tensor.detach().cpu().double().numpy()
    except (RuntimeError, TypeError, ValueError):  # sparse, lazy or without values
        return None
