"""Results as they lie on disk: evaluation folders, merged folders and bare CSV files."""

import logging
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from pydantic import ConfigDict, Field

from robustbench_rl.errors import UsageError
from robustbench_rl.results.csv_files import read_episodes
from robustbench_rl.results.manifest import Manifest, StoredSuite, for_every_game, protocol_of, read_manifest
from robustbench_rl.results.schema import CELL, INAPPLICABLE, REMARKS, ROW, WORST, Cell, Inapplicable
from robustbench_rl.results.summary import summarise
from robustbench_rl.schema import Record
from robustbench_rl.specs.attacks import suites
from robustbench_rl.specs.stored import read_json

log = logging.getLogger(__name__)

MERGED_MANIFEST, EPISODES = "leaderboard.json", "episodes.csv"

Entries = dict[str, dict[str, Any]]


class Provenance(Record):
    model_config = ConfigDict(extra="ignore")

    protocols: Entries = Field(default_factory=dict)
    models: Entries = Field(default_factory=dict)
    attacks: Entries = Field(default_factory=dict)
    fingerprints: list[dict[str, Any]] = Field(default_factory=list)
    machines: list[dict[str, Any]] = Field(default_factory=list)
    inapplicable: list[Inapplicable] = Field(default_factory=list)
    remarks: list[str] = Field(default_factory=list)
    suites: list[StoredSuite] = Field(default_factory=list)
    about: Entries = Field(default_factory=dict)
    precisions: dict[str, str] = Field(default_factory=dict)  # of each row's search, by `row_key`


class Results(NamedTuple):
    name: str
    episodes: pd.DataFrame
    provenance: Provenance

    def leaderboard(self) -> pd.DataFrame:
        table = summarise(self.episodes, self.provenance.suites, self.provenance.about)
        table.attrs = {INAPPLICABLE: self.provenance.inapplicable, REMARKS: self.provenance.remarks}
        return table


def of_run(name: str, rows: pd.DataFrame, manifest: Manifest) -> Results:
    """For each cell, the largest set of episodes that was asked for and played in full.

    The first episodes to finish are the short ones, so part of a set is never summarised.
    """
    asked, rows = manifest.asked, rows.sort_values([*CELL, "episode"], ignore_index=True)
    cells = rows.groupby(CELL)
    unbroken = (rows["episode"] == cells.cumcount()).groupby([rows[key] for key in CELL]).sum()
    whole = {cell: max((n for n in asked[cell] if n <= count), default=0) for cell, count in unbroken.items()}
    limits = pd.Series(list(whole.values()), dtype="int64").to_numpy()[cells.ngroup().to_numpy()]
    remarks = []
    if unfinished := sum(whole.get(cell, 0) < max(sizes) for cell, sizes in asked.items()):
        remarks.append(f"{unfinished} rows have unfinished episodes, and wait for their command to be run again.")
    protocols = {protocol_of(env, rules): {"env": env, **rules} for env, rules in manifest.identity["envs"].items()}
    attacks = {label: dict(definition) for label, definition in manifest.identity["attacks"].items()}
    for cell, precision in manifest.precisions.items():
        note_precision(attacks.setdefault(cell.attack, {}), precision)
    of_game = {rules["env"]: protocol for protocol, rules in protocols.items()}
    precisions = {row_key(cell, of_game[cell.env]): precision for cell, precision in manifest.precisions.items()}
    described = manifest.plain() | {"protocols": protocols, "attacks": attacks, "remarks": remarks}
    described["precisions"] = precisions
    provenance = Provenance.parse(described, name)
    return Results(name, rows[rows["episode"] < limits].reset_index(drop=True), provenance)


def row_key(cell: Cell, protocol: str) -> str:
    return f"{cell.model} under {cell.attack} at {cell.eps:.12g} of {cell.threat} in {protocol}"


def warn_of_remarks(results: Results) -> None:
    for remark in results.provenance.remarks:
        log.warning(f"{results.name}: {remark}")


def note_precision(attack: dict[str, Any], precision: str) -> None:
    """An attack's entry lists each precision that its search has used."""
    attack["precision"] = " and ".join(
        sorted({*attack.get("precision", precision).split(" and "), *precision.split(" and ")})
    )


def read_results(path: Path) -> Results:
    """A file called episodes.csv is read with the manifest beside it, if there is one."""
    file = path / EPISODES if path.is_dir() else path
    if path.is_dir() and not file.exists():
        raise UsageError(f"The folder {path} has no {EPISODES}. Name one that evaluate or certify has written to.")
    rows = read_episodes(file)
    if derived := {WORST, *suites()} & set(rows["attack"].unique()):
        raise UsageError(f"{file} has episodes of '{min(derived)}', a row that is derived from others. Rename them.")
    if file.name == EPISODES and (manifest := read_manifest(file.parent)):
        manifest.check_rows(rows, str(file))
        warn_of_remarks(results := of_run(str(path), rows, manifest))
        return results
    merged = read_json("leaderboard", file.with_name(MERGED_MANIFEST)) if file.name == EPISODES else None
    numbers = rows.groupby(ROW)["episode"]
    if gaps := int((numbers.max() >= numbers.size()).sum()):
        _refuse_two_spellings(rows, file)
        remark = f"{gaps} rows lack some of their episodes. If their run was stopped, they favour short episodes."
        log.warning(f"{path}: {remark}")
        merged = {**(merged or {}), "remarks": [remark]}
    provenance = Provenance.parse(merged or {}, str(path))
    known = for_every_game(rows["env"].unique(), provenance.suites)
    return Results(str(path), rows, provenance.model_copy(update={"suites": known}))


def _refuse_two_spellings(rows: pd.DataFrame, file: Path) -> None:
    """One retyped name splits a leaderboard row in two, each with gaps."""
    for column in ("model", "env", "attack"):
        seen: dict[str, str] = {}
        for name in rows[column].unique():
            if (first := seen.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)) != name:
                raise UsageError(f"{file} spells one {column} as both {first!a} and {name!a}. Use one spelling.")
