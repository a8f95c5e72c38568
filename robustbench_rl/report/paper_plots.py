"""The figure that goes with the table of methods: return against eps, with a panel for each game and attack."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from itertools import cycle

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from robustbench_rl.report.paper_tables import Comparison
from robustbench_rl.report.plots import STYLE, UNDATED, eps_label, spell_out_missing_glyphs

MOST_PANELS = 24
_COLUMNS = 3
_PANEL_INCHES = 3.6, 3.0
_DASHES, _MARKERS = ("-", "--", ":"), "osD^vPX*"


def as_pdf(comparisons: Sequence[Comparison]) -> bytes:
    shown = comparisons[:MOST_PANELS]
    names = list(dict.fromkeys(name for each in shown for name in each.curves))
    colours = (colormaps["tab10"](at % 10) for at in range(len(names)))
    styles = dict(zip(names, zip(colours, cycle(_DASHES), cycle(_MARKERS)), strict=True))
    columns, rows, lines = min(len(shown), _COLUMNS), -(-len(shown) // _COLUMNS), {}
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((_PANEL_INCHES[0] * columns + 1.5, _PANEL_INCHES[1] * rows), layout="constrained")
        for at, (title, attack, curves) in enumerate(shown, start=1):
            axes, first = figure.add_subplot(rows, columns, at), next(iter(curves.values()))[0]
            for name, own in curves.items():
                eps, mean, low, high = ([row[key] for row in own] for key in ("eps", "mean", "ci_low", "ci_high"))
                colour, dashes, marker = styles[name]
                axes.fill_between(eps, low, high, color=colour, alpha=0.1, linewidth=0)
                label = name + " (failed)" * bool(own[0]["failed"])
                (lines[label],) = axes.plot(eps, mean, color=colour, linestyle=dashes, marker=marker, fillstyle="none")
            axes.set_title(textwrap.fill(title.partition(", eps in")[0], 40), fontsize=10)
            axes.set(
                xlabel=eps_label(first["threat"], first["eps_unit"]), ylabel=textwrap.fill(f"return under {attack}", 36)
            )
        labels = [textwrap.fill(name, 24) for name in lines]
        figure.legend(list(lines.values()), labels, loc="outside right center", frameon=False, fontsize=9)
        spell_out_missing_glyphs(figure)
        figure.savefig(image := io.BytesIO(), format="pdf", metadata=UNDATED["pdf"])
    return image.getvalue()
