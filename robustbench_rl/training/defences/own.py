"""A defence of the user's own, and how a run records it."""

from typing import NamedTuple

from robustbench_rl import factories
from robustbench_rl.errors import UsageError
from robustbench_rl.training.defences.base import Defence
from robustbench_rl.user_code import is_reference, portable


class ResolvedDefence(NamedTuple):
    setting: object  # for an own defence its name and plain attributes, so that a run notices a change in those
    flag: object  # as a card's command gives it
    own: Defence | None = None


def resolve_defence(request: object) -> ResolvedDefence:
    """Built-in names, and mistakes, are passed on for the settings to judge."""
    reference = request if isinstance(request, str) and is_reference(request) else None
    if reference:
        request = factories.call_factory(reference).value
        if not isinstance(request, Defence):
            raise UsageError(f"{reference} gave a {type(request).__name__}. It must be a robustbench_rl.Defence.")
    if isinstance(request, type) and issubclass(request, Defence):
        request = request()
    if not isinstance(request, Defence):
        if isinstance(request, str) and request.endswith(")"):
            raise UsageError(f"Name your defence as file.py:Class, not as {request}.")
        return ResolvedDefence(request, request)
    plain = [f"{key}={value!r}" for key, value in vars(request).items() if isinstance(value, int | float | str)]
    name = f"{type(request).__name__}({', '.join(plain)})"
    return ResolvedDefence(name, portable(reference) if reference else name, request)
