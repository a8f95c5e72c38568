"""`--eps auto`: the search for the least eps at which an agent loses half its lead over blind play."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.results.breaking import is_broken, is_close
from robustbench_rl.results.schema import CLEAN, STANDARD, Cell
from robustbench_rl.specs.threats import eps_rule

log = logging.getLogger(__name__)

_FACTOR, _MOST_LEAPS = (
    4,
    6,
)  # eps changes by this factor, so many times at most, until the agent is seen to hold and to break


def with_next_eps(plan: EvaluationPlan, leaderboard: pd.DataFrame) -> EvaluationPlan | None:
    """The plan with one more eps for each agent and threat whose search goes on, or None if all have ended."""
    by_player = defaultdict[tuple[str, str, str], list[Cell]](list)
    for cell in plan.cells:
        if cell.attack != CLEAN:
            by_player[cell.env, cell.model, cell.threat].append(cell)
    table, cells = pd.DataFrame(leaderboard), dict(plan.cells)
    table["broken"] = is_broken(table)
    for (env, model, threat), own in by_player.items():
        rows = table[(table["env"] == env) & (table["model"] == model) & (table["threat"] == threat)]
        rows = rows[
            rows["attack"].isin([STANDARD, *(cell.attack for cell in own)]) & rows["eps"].isin([c.eps for c in own])
        ]
        if rows["broken"].isna().any():
            log.warning(f"{model} does not beat blind play, so it has no lead to lose, and no breaking eps.")
            continue
        most = eps_rule(threat).most_in(plan.cells[own[0]].model.env.eps_unit)
        seen = dict(zip(rows["eps"].unique(), rows.groupby("eps", sort=False)["broken"].any(), strict=True))
        if eps := next_eps(seen, own[0].eps, most, eps_rule(threat).whole):
            first = (cell for cell in own if cell.eps == own[0].eps)
            cells |= {cell._replace(eps=eps): replace(plan.cells[cell], grid=(eps,)) for cell in first}
    if len(cells) == len(plan.cells):
        return None
    return replace(
        plan, cells=cells, manifest=replace(plan.manifest, asked={cell: [plan.settings.episodes] for cell in cells})
    )


def next_eps(seen: Mapping[float, bool], first: float, most: float, whole: bool) -> float | None:
    """`seen` says for each eps so far whether the agent broke."""
    breaks = min((eps for eps in seen if seen[eps]), default=math.inf)
    holds = max((eps for eps in seen if eps < breaks), default=0.0)
    if is_close(holds, breaks, whole):
        return None
    wanted = holds * _FACTOR if breaks == math.inf else math.sqrt(holds * breaks) or breaks / _FACTOR
    if not first / _FACTOR**_MOST_LEAPS <= wanted <= first * _FACTOR**_MOST_LEAPS:
        return None
    eps = min(max(round(wanted), holds + 1) if whole else float(f"{wanted:.3g}"), most)
    return None if eps in seen else float(eps)
