"""Several sets of results as one. An episode counts once, and two versions of it are an error."""

import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.leaderboard.columns import ROW
from robustbench_rl.leaderboard.sources import Entries, Provenance, Results
from robustbench_rl.schema import differences

log = logging.getLogger(__name__)

_OUTCOME = ["seed", "return", "length", "truncated", "flips"]


def merge(parts: Sequence[Results]) -> Results:
    provenance = _provenance(parts)
    rows = pd.concat([part.episodes for part in parts], keys=range(len(parts)), names=["part", None])
    rows = rows.reset_index("part").reset_index(drop=True)
    if len(parts) > 1:
        rows = _once_each(rows, [part.name for part in parts])
    rows = rows.drop(columns="part").sort_values([*ROW, "episode"], ignore_index=True)
    if rows.empty:
        raise UsageError(f"There are no finished rows in {', '.join(part.name for part in parts)}.")
    return Results("merged", rows, provenance)


def _once_each(rows: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    rounded = rows.assign(**{"return": rows["return"].round(9)})  # spreadsheets keep 15 digits
    unique = rows[~rounded.duplicated([*ROW, "episode", *_OUTCOME])]
    for key in ("episode", "seed"):
        if len(clashes := unique[unique.duplicated([*ROW, key], keep=False)].sort_values([*ROW, key], kind="stable")):
            a, b = clashes.iloc[:2].to_dict("records")
            first, second = ({name: row[name] for name in ("episode", *_OUTCOME)} for row in (a, b))
            change = differences(first, second)[0]
            raise UsageError(
                f"{names[a['part']]} and {names[b['part']]} disagree about {key} {a[key]} of {a['model']} under "
                f"{a['attack']} at eps {a['eps']:g}: {change}. Leave one out, or see: robustbench-rl compare"
            )
    if repeats := len(rows) - len(unique):
        log.info(f"{repeats} episodes are in more than one source, alike, and count once.")
    return unique


def _provenance(parts: Sequence[Results]) -> Provenance:
    merged: dict[str, Any] = {}
    for section in ("protocols", "models", "attacks"):
        entries: Entries = merged.setdefault(section, {})
        for part in parts:
            for name, entry in getattr(part.provenance, section).items():
                if changes := differences(entries.setdefault(name, entry), entry):
                    raise UsageError(
                        f"{part.name} means something else by '{name}' than an earlier source ({changes[0]}). "
                        "Leave one out, or evaluate it under another name."
                    )
    for section in ("machines", "inapplicable", "remarks"):
        found = [entry for part in parts for entry in getattr(part.provenance, section)]
        merged[section] = [entry for at, entry in enumerate(found) if entry not in found[:at]]
    return Provenance(**merged)
