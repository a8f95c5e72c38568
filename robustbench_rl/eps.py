"""Perturbation sizes as users write them: in units of 1/255."""

import logging
from typing import Annotated

from pydantic import BeforeValidator

from robustbench_rl.errors import UsageError

log = logging.getLogger(__name__)

DEFAULT_GRID = (10, 20, 25)


def parse_eps(value: str | float) -> float:
    """Read `10` or `10/255` as 10.0."""
    text = str(value).replace(" ", "")
    try:
        eps = float(text.removesuffix("/255"))
    except ValueError:
        raise UsageError(f"eps '{value}' is not a number. Write it as 10 or 10/255.") from None
    if not 0 <= eps <= 255:
        raise UsageError(f"eps must be from 0 to 255, in units of 1/255, not {value}.")
    return float(format_eps(abs(eps)))


def parse_typed_eps(value: str | float) -> float:
    """`parse_eps`, with a notice for a value that may have been meant on the [0, 1] scale."""
    eps = parse_eps(value)
    if 0 < eps < 1 and "/" not in str(value):
        log.warning(f"eps {eps:g} means {eps:g}/255. For {eps:g} of the full range, write {eps * 255:g}.")
    return eps


def format_eps(eps: float) -> str:
    return f"{eps:.10g}"


Eps = Annotated[float, BeforeValidator(parse_eps)]
