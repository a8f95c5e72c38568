"""Drawing return against eps."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text

from robustbench_rl.report.panels import LINES, Panel
from robustbench_rl.results.schema import SEPARATOR, WORST, attack_in_words, unit_in_words
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.threats import name_of

_LABEL_WIDTH = 28  # characters in a line
_PANEL_INCHES = 4.6, 3.7
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "robustbench-rl", "pdf.fonttype": 42}
UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}


def draw(shown: Sequence[Panel], beside: Sequence[Panel], *formats: str) -> list[bytes]:
    """Draw the panels in two columns, on a scale that also fits those `beside` them."""
    ends = [
        row[key]
        for panel in beside
        for own in panel.curves.values()
        for row in own
        for key in ("mean", "ci_low", "ci_high")
    ]
    low, high = min(end for end in ends if end == end), max(end for end in ends if end == end)
    margin = 0.08 * (high - low) or 0.5
    columns, rows, images = min(len(shown), 2), (len(shown) + 1) // 2, []
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # in an SVG the viewer's fonts draw the text
        figure = Figure(figsize=(_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows))
        for at, panel in enumerate(shown):
            left, bottom = (at % 2 + 0.16) / columns, (rows - 1 - at // 2 + 0.28) / rows
            axes = figure.add_axes((left, bottom, 0.81 / columns, 0.64 / rows), ylim=(low - margin, high + margin))
            _draw_panel(axes, panel)
        for name in formats:
            if name == "pdf":
                spell_out_missing_glyphs(figure)
            # A legend of long names needs more room than the panel has.
            fit = "tight" if any(len(model) > _LABEL_WIDTH for panel in shown for model in panel.curves) else None
            figure.savefig(image := io.BytesIO(), format=name, metadata=UNDATED[name], bbox_inches=fit)
            images.append(image.getvalue())
    return images


def _draw_panel(axes: Axes, panel: Panel) -> None:
    lines = []
    styles = LINES if len(panel.curves) > 2 else LINES[1:]
    for own, style in zip(panel.curves.values(), styles, strict=False):
        joined, alone = ([row for row in own if row["joined"] == wanted] for wanted in (True, False))
        eps, mean, low, high = ([row[key] for row in joined] for key in ("eps", "mean", "ci_low", "ci_high"))
        axes.fill_between(eps, low, high, color=style["color"], alpha=0.12, linewidth=0)
        lines += axes.plot(eps, mean, **style)
        if alone:
            apart: Any = style | {"linestyle": "none", "fillstyle": "none"}
            axes.plot([row["eps"] for row in alone], [row["mean"] for row in alone], **apart)
    met = sorted({name for own in panel.curves.values() for name in own[-1]["attacks"].split(SEPARATOR)})
    worst = attack_in_words(WORST, SEPARATOR.join(met))
    under = "the worst attack" if worst == WORST else met[0] if len(met) == 1 else f"the {worst}"
    threat = next(iter(panel.curves.values()))[0]["threat"]
    axes.set_xlabel(eps_label(threat, panel.eps_unit))
    axes.set_ylabel(textwrap.fill(f"return under {under}", 42), fontsize=10 if len(under) < 30 else 8)
    axes.set_title(textwrap.shorten(panel.title, 50, placeholder="..."), fontsize=10)
    labels = [textwrap.fill(name, _LABEL_WIDTH) for name in panel.curves]
    place: Any = {"loc": "upper center", "bbox_to_anchor": (0.42, -0.19), "ncols": 2, "columnspacing": 1}
    axes.legend(lines, labels, frameon=False, fontsize=8, handlelength=3.2, labelspacing=1.1, **place)


def eps_label(threat: str, eps_unit: str) -> str:
    unit = unit_in_words(threat, eps_unit)
    return textwrap.fill("eps" + f" of {name_of(threat)}" * (threat != LINF) + f", in {unit}" * bool(unit), 55)


def spell_out_missing_glyphs(figure: Figure) -> None:
    """A PDF holds its own font. A character that this lacks is written as its code point, not as an empty box."""
    glyphs = get_font(findfont(FontProperties())).get_charmap()
    for text in figure.findobj(Text):
        text.set_text("".join(c if c == "\n" or ord(c) in glyphs else f"<U+{ord(c):04X}>" for c in text.get_text()))
