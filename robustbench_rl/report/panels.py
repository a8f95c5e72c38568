"""Which agents share a plot of return against eps, and which of their points a line joins."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from robustbench_rl.report.tables import Game
from robustbench_rl.results.schema import CLEAN, WORST
from robustbench_rl.results.standings import Row, is_single_attack

# Lines differ in width, dashes and marker, so that those which coincide all show, in grey too.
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
