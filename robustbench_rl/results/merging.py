"""Several sets of results as one. An episode counts once, and two versions of it are an error."""

import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.results.manifest import fingerprint_entry
from robustbench_rl.results.schema import DEFAULT_UNIT, ROW, SEVERAL, Subject
from robustbench_rl.results.sources import Entries, Provenance, Results, note_precision
from robustbench_rl.schema import differences
from robustbench_rl.user_code.fingerprints import Fingerprint, change_between

log = logging.getLogger(__name__)

_OUTCOME = ["seed", "return", "length", "truncated", "flips"]
_MAY_DIFFER = {"precision": None, "attack_seed": None}  # between the models that met one attack


def merge(parts: Sequence[Results]) -> Results:
    provenance = _provenance(parts)
    rows = pd.concat([part.episodes for part in parts], keys=range(len(parts)), names=["part", None])
    rows = rows.reset_index("part").reset_index(drop=True)
    if len(parts) > 1:
        rows = _without_duplicates(rows, [part.name for part in parts])
    rows = rows.drop(columns="part").sort_values([*ROW, "episode"], ignore_index=True)
    if rows.empty:
        raise UsageError(f"There are no finished rows in {', '.join(part.name for part in parts)}.")
    return Results("merged", rows, provenance)


def _without_duplicates(rows: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    rounded = rows.assign(**{"return": rows["return"].round(9)})  # spreadsheets keep 15 digits
    # Of two copies, the one from a release that records more.
    rounded = rounded.sort_values("blind_return", key=pd.isna, kind="stable")
    unique = rows[~rounded.duplicated([*ROW, "episode", *_OUTCOME]).reindex(rows.index)]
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
                known = entries.setdefault(name, dict(entry))
                if changes := differences(known | _MAY_DIFFER, entry | _MAY_DIFFER):
                    raise _name_conflict(part, name, changes[0])
                if known.get("attack_seed") != entry.get("attack_seed"):
                    known["attack_seed"] = SEVERAL
                if "precision" in entry:
                    note_precision(known, str(entry["precision"]))
    fingerprints: dict[Subject, Fingerprint] = {}
    units: dict[Subject, set[str]] = {}
    for part in parts:
        try:
            for subject, found in map(fingerprint_entry, part.provenance.fingerprints):
                known, own = fingerprints.setdefault(subject, found), _units(part, subject.env)
                if units.setdefault(subject, own) != own:  # the unit of eps scales the inputs of a probe
                    found = {key: value for key, value in found.items() if key != "probe"}
                if change := change_between(known, found):
                    raise _name_conflict(part, str(subject), change)
        except (KeyError, TypeError, IndexError) as error:
            raise UsageError(f"The fingerprints in {part.name} are damaged ({error}). Restore its JSON file.") from None
    merged["fingerprints"] = [subject._asdict() | found for subject, found in sorted(fingerprints.items())]
    for section in ("machines", "inapplicable", "remarks"):
        listed = [entry for part in parts for entry in getattr(part.provenance, section)]
        merged[section] = [entry for at, entry in enumerate(listed) if entry not in listed[:at]]
    merged["suites"] = sorted({suite for part in parts for suite in part.provenance.suites})
    merged["about"] = {name: entry for part in reversed(parts) for name, entry in part.provenance.about.items()}
    merged["precisions"] = {key: used for part in reversed(parts) for key, used in part.provenance.precisions.items()}
    return Provenance(**merged)


def _units(part: Results, env: str) -> set[str]:
    protocols = part.provenance.protocols.values()
    return {rules.get("eps_unit", DEFAULT_UNIT) for rules in protocols if rules.get("env") == env}


def _name_conflict(part: Results, name: str, change: str) -> UsageError:
    return UsageError(
        f"{part.name} means something else by '{name}' than an earlier source ({change}). "
        "Leave one out, or evaluate it under another name."
    )
