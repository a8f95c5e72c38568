"""What "beyond noise" means, in flags, verdicts and curricula."""

import statistics
from collections.abc import Sequence
from typing import Any

ERRORS = 3  # standard errors


def beyond_noise(lead: Any, standard_error: Any, errors: float = ERRORS) -> Any:
    """Whether a lead is more than so many standard errors. It takes numbers or columns."""
    return lead > errors * standard_error + 1e-9


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0


def beats(returns: Sequence[float], others: Sequence[float], errors: float = ERRORS) -> bool:
    """Whether the first returns are higher beyond noise, on the same seeds."""
    leads = [ours - theirs for ours, theirs in zip(returns, others, strict=True)]
    return beyond_noise(statistics.fmean(leads), standard_error(leads), errors)
