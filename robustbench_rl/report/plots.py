"""Return against eps. Lines differ in width, dashes and marker, so that those which coincide all show, in grey too."""

import io
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text

from robustbench_rl.report.tables import Game
from robustbench_rl.results.schema import CLEAN, SEPARATOR, WORST, attack_in_words, unit_in_words
from robustbench_rl.results.standings import Row, is_single_attack
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.threats import name_of

_LABEL_WIDTH = 28  # characters in a line
_PANEL_INCHES = 4.6, 3.7
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "robustbench-rl", "pdf.fonttype": 42}
UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
# From back to front: each is thinner and darker than those that it may cover.
LINES: tuple[dict[str, Any], ...] = (
    {"color": "#f2c56b", "linewidth": 7, "linestyle": "-", "marker": "o", "markersize": 14},
    {"color": "#4aa3df", "linewidth": 4, "linestyle": (0, (3, 1)), "marker": "s", "markersize": 8},
    {"color": "#b3362b", "linewidth": 2.2, "linestyle": (0, (1, 1.5)), "marker": "^", "markersize": 6},
    {"color": "#000000", "linewidth": 0.8, "linestyle": "-", "marker": "x", "markersize": 13},
)


class Panel(NamedTuple):
    title: str
    eps_unit: str
    curves: dict[str, list[Row]]


def panels(game: Game, groups: Sequence[Row] = ()) -> list[Panel]:
    """Groups first, then the best agents. A panel holds only those that are ranked together."""
    first, found = game.rows[0], list[Panel]()
    own_groups = [row for row in groups if all(row[key] == first[key] for key in ("env", "protocol", "threat"))]
    found += _split(f"{game.title}: groups", first["eps_unit"], _curves(own_groups, "group"))
    by_model = _curves(game.rows, "model")
    for section in game.sections:
        curves = {agent.name: by_model[agent.name] for agent in section.agents if agent.worst}
        found += _split(game.title + ": ranked apart" * bool(section.why_apart), first["eps_unit"], curves)
    return found


def _curves(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    """A point is `joined` to the line if it met the attacks of the eps that met most. The clean one always is."""
    curves, met = defaultdict[str, list[Row]](list), defaultdict[tuple[str, float], set[str]](set)
    for row in rows:
        if row["attack"] in (CLEAN, WORST):
            curves[row[key]].append(row)
        elif is_single_attack(row["attack"]):
            met[row[key], row["eps"]].add(row["attack"])
    most = {name: max((met[name, row["eps"]] for row in own), key=len) for name, own in curves.items()}
    return {
        name: [row | {"joined": not row["eps"] or met[name, row["eps"]] == most[name]} for row in own]
        for name, own in curves.items()
        if own[-1]["attack"] == WORST
    }


def _split(title: str, eps_unit: str, curves: dict[str, list[Row]]) -> Iterator[Panel]:
    names, title = list(curves), re.sub(", eps in [^:]*", "", title)
    for start in range(0, len(names), len(LINES)):
        yield Panel(title, eps_unit, {name: curves[name] for name in names[start : start + len(LINES)]})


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
