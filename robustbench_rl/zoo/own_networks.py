"""The factory that a card names for a user's own network: recording it, and running it again."""

import inspect
import logging
from contextlib import suppress
from pathlib import Path

from torch import nn

from robustbench_rl import factories
from robustbench_rl.agents.policy import as_policy, decision_module
from robustbench_rl.errors import UsageError
from robustbench_rl.user_code import is_installed, is_reference, portable, refuse_strangers_code

log = logging.getLogger(__name__)


def factory_of(module: object) -> str | None:
    """The module's class, if a file of the user's defines it and it takes no arguments."""
    kind = type(module)
    with suppress(TypeError, OSError):
        inspect.signature(kind).bind()
        file = Path(inspect.getfile(kind))
        if kind.__qualname__ == kind.__name__ and file.is_file() and not is_installed(file.absolute()):
            return portable(f"{file}:{kind.__name__}")
    return None


def run_factory(reference: str | None, card: Path) -> nn.Module:
    advice = f"Load {card.with_suffix('.safetensors')} into your module yourself; its keys start with 'module.'."
    if reference is None or not is_reference(reference):
        raise UsageError(f"{card} is for a network of your own, and names no file that makes it. {advice}")
    refuse_strangers_code(reference, card, advice)
    log.warning(f"Running {reference}, which makes the network of {card}.")
    return decision_module(as_policy(factories.call_factory(reference).value, reference))
