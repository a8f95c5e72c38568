"""run.json: how the episodes of an evaluation folder were made."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.files import read_json
from robustbench_rl.fingerprints import Fingerprint
from robustbench_rl.leaderboard.columns import CELL, DEFAULT_UNIT, Cell, Inapplicable, Subject
from robustbench_rl.leaderboard.suites import StoredSuite, for_every_game

RUN_MANIFEST = "run.json"
RUN_FORMAT = 3  # of leaderboard.json too. docs/development.md says what each format brought.
UNRECORDED = "auto"  # the precision of a cell from format 1, which kept only what was asked for

# For each section ("envs", "models", "attacks") and name, what must never change within a folder.
Identity = dict[str, dict[str, dict[str, Any]]]


def protocol_of(env_id: str, rules: Mapping[str, Any]) -> str:
    """Equal for rows that can be compared: the same game, seeds, step limit, way of acting and unit of eps."""
    return "p" + hashlib.sha256(json.dumps([1, env_id, rules], sort_keys=True).encode()).hexdigest()[:8]


@dataclass
class Manifest:
    identity: Identity = field(default_factory=lambda: {"envs": {}, "models": {}, "attacks": {}})
    asked: dict[Cell, list[int]] = field(default_factory=dict)  # every number of episodes that a command has asked for
    precisions: dict[Cell, str] = field(default_factory=dict)  # of the attack's search
    # Played before format 3 by an attack that may have had copies of the game, which then shared the real draws.
    with_foresight: set[Cell] = field(default_factory=set)
    fingerprints: dict[Subject, Fingerprint] = field(default_factory=dict)
    machines: list[dict[str, Any]] = field(default_factory=list)
    inapplicable: list[Inapplicable] = field(default_factory=list)
    suites: list[StoredSuite] = field(default_factory=list)
    about: dict[str, dict[str, Any]] = field(default_factory=dict)  # each model's origin, for the page

    def plain(self) -> dict[str, Any]:
        cells = [
            cell._asdict()
            | {"episodes": sizes}
            | ({"precision": self.precisions[cell]} if cell in self.precisions else {})
            | ({"foresight": True} if cell in self.with_foresight else {})
            for cell, sizes in sorted(self.asked.items())
        ]
        return {
            "format": RUN_FORMAT,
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
    if (stored := read_json(folder / RUN_MANIFEST, RUN_FORMAT)) is None:
        return None
    try:
        manifest = Manifest({section: dict(stored[section]) for section in ("envs", "models", "attacks")})
        by_attack = {label: entry.pop("precision", None) for label, entry in manifest.identity["attacks"].items()}
        for rules in manifest.identity["envs"].values():
            int(rules["max_steps"] + rules.get("seed", rules.get("start_level")))
        manifest.fingerprints = dict(map(fingerprint_entry, stored.get("fingerprints", [])))
        users_attacks = {subject.attack for subject in manifest.fingerprints} - {""}
        for entry in stored["cells"]:
            cell = Cell(*(entry[key] for key in CELL))
            manifest.asked[cell] = [int(count) for count in entry["episodes"]]
            if precision := entry.get("precision", by_attack.get(cell.attack)):
                manifest.precisions[cell] = precision
            may_have_copied = cell.attack.startswith("lookahead") or cell.attack in users_attacks
            if entry.get("foresight", stored["format"] < 3 and may_have_copied):
                manifest.with_foresight.add(cell)
        manifest.machines = list(stored["machines"])
        manifest.inapplicable = [Inapplicable(**entry) for entry in stored.get("inapplicable", [])]
        suites = [StoredSuite(each["env"], each["name"], tuple(each["attacks"])) for each in stored.get("suites", [])]
        manifest.suites = for_every_game(manifest.identity["envs"], suites)
        manifest.about = dict(stored.get("about", {}))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{folder / RUN_MANIFEST} is damaged ({error}). Restore it.") from None
    return manifest


def fingerprint_entry(entry: Mapping[str, Any]) -> tuple[Subject, Fingerprint]:
    subject = Subject(*(str(entry[key]) for key in Subject._fields))
    return subject, {key: value for key, value in entry.items() if key not in Subject._fields}
