"""The errors that reach users as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class UnsupportedError(UsageError):
    """This agent or environment cannot do what was asked of it."""


class UnboundedError(UsageError):
    """A game's observations have no range."""


class FalseCertificateError(UsageError):
    """An attack has done what a certificate rules out."""


class RunError(RuntimeError):
    """A run that had started cannot go on. What it had finished is kept."""


class DivergedError(RunError):
    """Training produced NaN or infinity."""


def unknown(kind: str, name: str, choices: Iterable[str], remedy: str = "") -> UsageError:
    """The error for a misspelt name, suggesting the nearest choice."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    hint = f" Did you mean '{by_lower[nearest[0]]}'?" if nearest else ""
    remedy = remedy or f"Choose from: {', '.join(by_lower.values())}."
    return UsageError(f"Unknown {kind} '{name}'.{hint} {remedy}")
