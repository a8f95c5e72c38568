"""The factory that a card names for a user's own network: recording it, and running it again."""

import inspect
import logging
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from robustbench_rl import factories
from robustbench_rl.agents.policy import as_policy, decision_module
from robustbench_rl.errors import UsageError

log = logging.getLogger(__name__)


def portable(reference: str) -> str:
    """With its file named from the working folder, since a card travels."""
    where, name = reference.rsplit(":", 1)
    return f"{Path(os.path.relpath(where)).as_posix()}:{name}" if where.endswith(".py") else reference


def factory_of(module: nn.Module) -> str | None:
    """The module's class, if a file of the user's defines it and it takes no arguments."""
    kind = type(module)
    with suppress(TypeError, OSError):
        inspect.signature(kind).bind()
        file = Path(inspect.getfile(kind))
        if kind.__qualname__ == kind.__name__ and file.is_file() and not _installed(file):
            return portable(f"{file}:{kind.__name__}")
    return None


def run_factory(reference: str | None, card: Path) -> nn.Module:
    """A card may be a stranger's. So it can name only the user's own code: none that came with it, and no library's."""
    advice = f"Load {card.with_suffix('.safetensors')} into your module yourself; its keys start with 'module.'."
    if reference is None or not factories.is_factory(reference):
        raise UsageError(f"{card} is for a network of your own, and names no file that makes it. {advice}")
    places = _places_of(reference.rsplit(":", 1)[0])
    if not places:
        raise UsageError(f"{card} needs {reference}, which is not here. Run this from the folder it was trained in.")
    if any(place.is_relative_to(card.resolve().parent) or _installed(place) for place in places):
        raise UsageError(f"{card} names {reference}, which came with it or is a library's, so it was not run. {advice}")
    log.warning(f"Running {reference}, which makes the network of {card}.")
    return decision_module(as_policy(factories.call_factory(reference).value, reference))


def _places_of(where: str) -> list[Path]:
    """Everywhere that a file or a module could be read from, found without running anything."""
    if where.endswith(".py"):
        return [Path(where).resolve()] if Path(where).is_file() else []
    top, *rest = where.split(".")
    if top in sys.stdlib_module_names:
        return [Path(os.__file__).resolve()]
    roots = [Path(top), Path(f"{top}.py")]
    if spec := find_spec(top):
        roots += map(Path, spec.submodule_search_locations or [spec.origin or ""])
    return [root.joinpath(*rest).resolve() for root in roots if root.exists()]


def _installed(file: Path) -> bool:
    file = file.resolve()
    libraries = Path(os.__file__).resolve().parent, Path(__file__).resolve().parents[1]
    in_packages = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(in_packages) or any(map(file.is_relative_to, libraries))
