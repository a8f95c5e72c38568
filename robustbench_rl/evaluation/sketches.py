"""Pictures of what is not an image: a vector, and a robot. They need no graphics driver."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from PIL import Image, ImageDraw

PANEL = 168  # pixels
_PAPER, _INK, _FAINT = "#f2f4f8", "#1a55a8", "#99a"
_METRES = 2.4  # across a side view
_GROUND = 0.9 * PANEL


def bars(values: NDArray[Any], marks: NDArray[Any] | None = None) -> Image.Image:
    """Of values from -1 to 1, each perhaps with a mark to compare it with."""
    picture = Image.new("RGB", (PANEL, PANEL), _PAPER)
    pen, width, middle = ImageDraw.Draw(picture), PANEL / len(values), PANEL / 2

    def height(value: float) -> float:
        return middle * (1 - 0.95 * min(max(value, -1), 1))

    pen.line((0, middle, PANEL, middle), _FAINT)
    for at, value in enumerate(values.tolist()):
        left, right, (top, bottom) = (at + 0.15) * width, (at + 0.85) * width, sorted([middle, height(value)])
        pen.rectangle((left, top, right, bottom), _INK)
        if marks is not None:
            pen.line((at * width, height(marks[at]), (at + 1) * width, height(marks[at])), "black", 2)
    return picture


def side_view(strokes: Sequence[tuple[float, float, float, float, float]]) -> Image.Image:
    """Of an `Env.outline`. The view follows the robot, over a tick for each metre."""
    picture = Image.new("RGB", (PANEL, PANEL), _PAPER)
    pen, scale, centre = ImageDraw.Draw(picture), PANEL / _METRES, (strokes[0][0] + strokes[0][2]) / 2

    def place(x: float, y: float) -> tuple[float, float]:
        return PANEL / 2 + (x - centre) * scale, _GROUND - y * scale

    pen.line((0, _GROUND, PANEL, _GROUND), _FAINT)
    for metre in range(math.floor(centre - _METRES), math.ceil(centre + _METRES)):
        pen.line((place(metre, 0), place(metre, -0.1)), _FAINT)
    for x, y, other_x, other_y, radius in strokes:
        pen.line((place(x, y), place(other_x, other_y)), _INK, round(2 * radius * scale))
        for end in (place(x, y), place(other_x, other_y)):
            pen.circle(end, radius * scale, _INK)
    return picture
