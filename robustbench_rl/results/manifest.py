"""run.json: how the episodes of an evaluation folder were made."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.results.schema import CELL, DEFAULT_UNIT, STANDARD, Cell, Inapplicable, Subject, model_key
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.specs.stored import read_json
from robustbench_rl.user_code.fingerprints import Fingerprint

_FIRST_SUITES = {"bcl": ("pgd", "ri-fgsm", "ri-fgsm-multi", "ri-fgsm-multi-t"), "standard": ("lookahead", "square")}
RUN_MANIFEST = "run.json"
UNRECORDED = "auto"  # the precision of a stored cell that does not say which one was really used

# For each section ("envs", "models", "attacks") and name, what must never change within a folder.
Identity = dict[str, dict[str, dict[str, Any]]]


class StoredSuite(NamedTuple):
    """Which attacks a suite held when a game's episodes were played. A folder keeps that, since suites may grow."""

    env: str
    name: str
    attacks: tuple[str, ...]
    threat: str = LINF


def for_every_game(envs: Iterable[str], stored: Iterable[StoredSuite]) -> list[StoredSuite]:
    """Results that store no suites for a game, such as a bare CSV, get those of the first release."""
    found = set(stored)
    without = set(envs) - {suite.env for suite in found}
    return sorted(
        found | {StoredSuite(env, name, attacks) for env in without for name, attacks in _FIRST_SUITES.items()}
    )


def protocol_of(env_id: str, rules: Mapping[str, Any]) -> str:
    """An id that is equal for comparable rows: those with the same game, seeds, step limit, acting and unit of eps."""
    return "p" + hashlib.sha256(json.dumps([1, env_id, rules], sort_keys=True).encode()).hexdigest()[:8]


@dataclass
class Manifest:
    identity: Identity = field(default_factory=lambda: {"envs": {}, "models": {}, "attacks": {}})
    asked: dict[Cell, list[int]] = field(default_factory=dict)  # every number of episodes that a command has asked for
    precisions: dict[Cell, str] = field(default_factory=dict)  # of the attack's search
    # Cells whose attack may have had copies of the game that shared the real episode's random draws.
    with_foresight: set[Cell] = field(default_factory=set)
    fingerprints: dict[Subject, Fingerprint] = field(default_factory=dict)
    machines: list[dict[str, Any]] = field(default_factory=list)
    inapplicable: list[Inapplicable] = field(default_factory=list)
    suites: list[StoredSuite] = field(default_factory=list)
    about: dict[str, dict[str, Any]] = field(default_factory=dict)  # each model's origin, for the page

    def without_unplayed(self, played: Collection[Cell]) -> "Manifest":
        """A model or an attack that failed before its first episode may be mended and tried again."""
        used = {name for cell in played for name in (cell.env, cell.attack, model_key(cell.model, cell.env))}

        def only(entries: Mapping[Any, Any], keys: Collection[object]) -> dict[Any, Any]:
            return {key: entry for key, entry in entries.items() if key in keys}

        return replace(
            self,
            identity={section: only(entries, used) for section, entries in self.identity.items()},
            asked=only(self.asked, played),
            precisions=only(self.precisions, played),
            with_foresight=self.with_foresight.intersection(played),
            fingerprints={of: found for of, found in self.fingerprints.items() if any(map(of.covers, played))},
            suites=[suite for suite in self.suites if suite.env in used],
            about=only(self.about, used),
        )

    def games(self) -> dict[str, dict[str, Any]]:
        """Each game's rules, and the model that its shared deviations come from."""
        found = {env: dict(rules) for env, rules in self.identity["envs"].items()}
        for cell in self.asked:
            if owner := self.about.get(model_key(cell.model, cell.env), {}).get("eps_scale_of"):
                found[cell.env]["eps_scale_of"] = owner
        return found

    def standard_of(self, env: str, model: str, threat: str) -> tuple[str, ...] | None:
        """The largest form of `standard` that the model has met here, if any."""
        met = {cell.attack for cell in self.asked if (cell.env, cell.model, cell.threat) == (env, model, threat)}
        forms = [each.attacks for each in self.suites if (each.env, each.name, each.threat) == (env, STANDARD, threat)]
        return max(filter(met.issuperset, forms), key=len, default=None)

    def plain(self) -> dict[str, Any]:
        cells = [
            cell._asdict()
            | {"episodes": sizes}
            | ({"precision": self.precisions[cell]} if cell in self.precisions else {})
            | ({"foresight": True} if cell in self.with_foresight else {})
            for cell, sizes in sorted(self.asked.items())
        ]
        return {
            **self.identity,
            "cells": cells,
            "fingerprints": [subject._asdict() | found for subject, found in sorted(self.fingerprints.items())],
            "machines": self.machines,
            "inapplicable": [entry._asdict() for entry in self.inapplicable],
            "suites": [entry._asdict() for entry in self.suites],
            "about": self.about,
        }

    def check_rows(self, rows: pd.DataFrame, name: str) -> None:
        """They must be what a run under this manifest can have written."""
        for (env, *others), own in rows.groupby(CELL):
            if (cell := Cell(env, *others)) not in self.asked or env not in self.identity["envs"]:
                raise UsageError(f"{name} has rows that {RUN_MANIFEST} does not know: {cell}. Remove them.")
            rules = self.identity["envs"][env]
            wrong = {
                "protocol": ~own["protocol"].isin([protocol_of(env, rules), "unknown"]),
                "seed": own["seed"] != own["episode"] + rules.get("seed", rules.get("start_level")),
                "length": own["length"] > rules["max_steps"],
                "eps_unit": own["eps_unit"] != rules.get("eps_unit", DEFAULT_UNIT),
            }
            for column, differs in wrong.items():
                if differs.any():
                    row = own[differs].iloc[0]
                    raise UsageError(
                        f"In {name}, episode {row['episode']} of {cell.model} under {cell.attack} at eps {cell.eps:g} "
                        f"has the {column} {row[column]}, which {RUN_MANIFEST} rules out. Remove that row."
                    )


def read_manifest(folder: Path) -> Manifest | None:
    if (stored := read_json("evaluation", folder / RUN_MANIFEST)) is None:
        return None
    try:
        manifest = Manifest({section: dict(stored[section]) for section in ("envs", "models", "attacks")})
        for rules in manifest.identity["envs"].values():
            int(rules["max_steps"] + rules.get("seed", rules.get("start_level")))
        manifest.fingerprints = dict(map(fingerprint_entry, stored.get("fingerprints", [])))
        for entry in stored["cells"]:
            cell = Cell(*(entry[key] for key in CELL))
            manifest.asked[cell] = [int(count) for count in entry["episodes"]]
            if precision := entry.get("precision"):
                manifest.precisions[cell] = precision
            if entry.get("foresight"):
                manifest.with_foresight.add(cell)
        manifest.machines = list(stored["machines"])
        manifest.inapplicable = [Inapplicable(**entry) for entry in stored.get("inapplicable", [])]
        suites = [StoredSuite(**each | {"attacks": tuple(each["attacks"])}) for each in stored.get("suites", [])]
        manifest.suites = for_every_game(manifest.identity["envs"], suites)
        manifest.about = dict(stored.get("about", {}))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{folder / RUN_MANIFEST} is damaged ({error}). Restore it.") from None
    return manifest


def fingerprint_entry(entry: Mapping[str, Any]) -> tuple[Subject, Fingerprint]:
    subject = Subject(*(str(entry.get(key, "")) for key in Subject._fields))
    return subject, {key: value for key, value in entry.items() if key not in Subject._fields}
