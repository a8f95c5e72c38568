"""Perturbation sizes as users write them: by default in units of 1/255."""

import re
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

from robustbench_rl.errors import UsageError

DEFAULT_GRID = (10, 20, 25)
AUTO = "auto"  # in place of a grid: search for the eps at which an agent breaks
MAX_EPS_IN_UNITS = 10**9


class EpsRule(NamedTuple):
    """What eps means under a threat, and the values that it may take."""

    unit: str | None = None  # None is the unit of the observations: 1/255 of their range, or what --eps-unit names
    most: float = MAX_EPS_IN_UNITS  # where the unit is not one that --eps-unit names
    usual: tuple[float, ...] = ()  # likewise
    usual_in_named_units: tuple[float, ...] = ()
    whole: bool = False

    def is_in_named_unit(self, eps_unit: str | None) -> bool:
        return self.unit is None and eps_unit not in (None, "255")

    def most_in(self, eps_unit: str | None) -> float:
        return MAX_EPS_IN_UNITS if self.is_in_named_unit(eps_unit) else self.most

    def usual_in(self, eps_unit: str | None) -> tuple[float, ...]:
        return self.usual_in_named_units if self.is_in_named_unit(eps_unit) else self.usual


def parse_eps(value: str | float, most: float = MAX_EPS_IN_UNITS) -> float:
    """Read `10` or `10/255` as 10.0."""
    text = str(value).replace(" ", "")
    try:
        eps = float(text.removesuffix("/255"))
    except ValueError:
        raise UsageError(f"eps '{value}' is not a number. Write it as 10 or 10/255.") from None
    if not 0 <= eps <= most:
        raise UsageError(f"eps must be from 0 to {most:,.0f}, in units of 1/255, not {value}.")
    return float(format_eps(abs(eps)))


def parse_grid(values: Iterable[str | float], unit: str | None, most: float = 255) -> list[float]:
    """`unit` is None for 1/255 of the range. Values may also be joined by commas."""
    pieces = [piece for value in values for piece in _split(value)]
    if unit is not None:
        return sorted({_parse_plain(piece) for piece in pieces})
    grid = sorted({parse_eps(piece, most) for piece in pieces})
    # Papers give eps on the [0, 1] scale too. A value above 1 shows that this grid is not on it.
    for piece in pieces if grid and grid[-1] <= 1 else ():
        if 0 < (eps := parse_eps(piece)) < 1 and "/" not in str(piece):
            meant = round(eps * 255) if abs(eps * 255 - round(eps * 255)) < 0.02 * eps * 255 else eps * 255
            raise UsageError(
                f"eps {eps:g} is ambiguous, since eps is in units of 1/255. For {eps:g} of the full range, write "
                f"{as_typed(meant, None)}. For {eps:g} of one pixel value, write {eps:g}/255."
            )
    return grid


def as_typed(eps: float, unit: str | None) -> str:
    """The text with which a command asks for this eps."""
    return format_eps(eps) + "/255" * (unit in (None, "255") and 0 < eps < 1)


def _split(value: str | float) -> list[str | float]:
    if not isinstance(value, str):
        return [value]
    if match := re.fullmatch(r"(\d+),(\d+)", value.strip()):
        raise UsageError(
            f"eps '{value}' is ambiguous, since a comma may also mark decimals. "
            f"Write {match[1]}.{match[2]} for one value, or {match[1]} {match[2]} for two."
        )
    return [piece for piece in value.split(",") if piece.strip()] or ([] if "," in value else [value])


def _parse_plain(value: str | float) -> float:
    try:
        eps = float(value)
    except ValueError:
        raise UsageError(f"In this unit or threat, eps must be a plain number such as 0.075, not '{value}'.") from None
    if not 0 <= eps <= MAX_EPS_IN_UNITS:
        raise UsageError(f"In this unit or threat, eps must be from 0 to {MAX_EPS_IN_UNITS:,}, not {value}.")
    return float(format_eps(abs(eps)))


def format_eps(eps: float) -> str:
    return f"{eps:.10g}"


Eps = Annotated[float, BeforeValidator(parse_eps)]
