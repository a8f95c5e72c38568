"""Return against eps, for the models of one game."""

import io
import warnings
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from robustbench_rl.leaderboard.columns import CLEAN, UNITS, WORST
from robustbench_rl.leaderboard.tables import model_order

MOST_MODELS = 10
_LONGEST_LABEL = 40
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "robustbench-rl"}


def return_plot(title: str, rows: pd.DataFrame) -> bytes | None:
    """An SVG of the best models under their worst attack, with 95% intervals. None if nothing was attacked."""
    if not (rows["attack"] == WORST).any():
        return None
    rows = rows[rows["attack"].isin([CLEAN, WORST])]
    models, image = model_order(rows), io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts draw the text
        figure = Figure(figsize=(8, 3.8), layout="constrained")
        axes, lines = figure.subplots(), []
        for model, marker in zip(models[:MOST_MODELS], "osD^vP<X>*", strict=False):
            own = rows[rows["model"] == model]
            lines += axes.plot(own["eps"], own["mean"], marker=marker, markersize=5)
            axes.fill_between(own["eps"], own["ci_low"], own["ci_high"], color=lines[-1].get_color(), alpha=0.15, lw=0)
        shown = f" (best {MOST_MODELS} of {len(models)})" if len(models) > MOST_MODELS else ""
        axes.set(
            title=title + shown,
            xlabel=f"eps, in {UNITS[rows['eps_unit'].iloc[0]]}",
            ylabel="return under the worst attack",
        )
        labels = [model[:_LONGEST_LABEL] for model in models[:MOST_MODELS]]
        figure.legend(lines, labels, loc="outside right upper", frameon=False)
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()
