"""An output folder: what was asked for, and the episodes played so far."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.files import read_json, write_json
from robustbench_rl.leaderboard.columns import CELL, EPISODE_COLUMNS, Cell, Inapplicable
from robustbench_rl.leaderboard.csv_files import read_episodes, write_table
from robustbench_rl.leaderboard.sources import EPISODES, RUN_FORMAT, RUN_MANIFEST, Results, asked_for, of_run
from robustbench_rl.schema import differences

_SAVE_SECONDS = 2.0

# For each section ("envs", "models", "attacks") and name, what must never change within a folder.
Identity = Mapping[str, Mapping[str, Mapping[str, Any]]]


class Store:
    """The caller must hold the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / EPISODES
        manifest = read_json(folder / RUN_MANIFEST, RUN_FORMAT)
        if manifest is None and self._path.exists():
            raise UsageError(
                f"{folder} has an episodes.csv but no {RUN_MANIFEST} to say how it was made. Choose another --out."
            )
        self._manifest = manifest or {
            "format": RUN_FORMAT,
            "envs": {},
            "models": {},
            "attacks": {},
            "cells": [],
            "machines": [],
        }
        self._rows = read_episodes(self._path) if self._path.exists() else _frame([])
        self._asked = asked_for(self._manifest)
        self._played = {Cell(*key): set(rows) for key, rows in self._rows.groupby(CELL)["episode"]}
        if strangers := self._played.keys() - self._asked.keys():
            raise UsageError(f"{self._path} has rows that {RUN_MANIFEST} does not know: {min(strangers)}. Remove them.")
        self._inapplicable = [Inapplicable(**entry) for entry in self._manifest.get("inapplicable", [])]
        self._new: list[dict[str, Any]] = []
        self._next_save = 0.0

    def admit(
        self,
        identity: Identity,
        cells: list[Cell],
        episodes: int,
        machine: dict[str, Any],
        inapplicable: list[Inapplicable],
    ) -> None:
        """Record a request, or refuse it if its rows could not stand beside those already here."""
        self._forget_unplayed()
        changes = [
            f"{name}: {change}"
            for section, entries in identity.items()
            for name, entry in entries.items()
            for change in differences(self._manifest[section].get(name, entry), entry)
        ]
        if changes:
            raise UsageError(
                f"{self._folder} holds results that these would not be comparable with ({'; '.join(changes)}). "
                "Choose another --out."
            )
        for section, entries in identity.items():
            self._manifest[section] |= entries
        for cell in cells:
            self._asked[cell] = sorted({*self._asked.get(cell, []), episodes})
        self._manifest["cells"] = [cell._asdict() | {"episodes": sizes} for cell, sizes in sorted(self._asked.items())]
        self._inapplicable = sorted({*self._inapplicable, *inapplicable})
        self._manifest["inapplicable"] = [entry._asdict() for entry in self._inapplicable]
        if machine not in self._manifest["machines"]:
            self._manifest["machines"].append(machine)
        write_json(self._folder / RUN_MANIFEST, self._manifest)

    def _forget_unplayed(self) -> None:
        """A model or attack that failed before its first episode may be mended and tried again."""
        self._asked = {cell: sizes for cell, sizes in self._asked.items() if cell in self._played}
        used = {name for cell in self._played for name in (cell.env, cell.attack, model_key(cell.model, cell.env))}
        for section in ("envs", "models", "attacks"):
            self._manifest[section] = {name: entry for name, entry in self._manifest[section].items() if name in used}

    def missing(self, cell: Cell, episodes: int) -> list[int]:
        played = self._played.get(cell, set())
        return [episode for episode in range(episodes) if episode not in played]

    def add(self, cell: Cell, episode: int, values: Mapping[str, Any]) -> None:
        played = self._played.setdefault(cell, set())
        if episode not in played:  # a job that starts over reports its episodes again
            self._new.append(cell._asdict() | {"episode": episode, **values})
            played.add(episode)

    def save_if_due(self) -> None:
        if (started := time.monotonic()) >= self._next_save and self._new:
            self.save()
            # A large file is rewritten less often, so that saving stays a small share of the run.
            self._next_save = time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - started))

    def save(self) -> None:
        if self._new:
            rows = pd.concat([self._rows, _frame(self._new)]).drop_duplicates([*CELL, "episode"])
            self._rows = rows.sort_values([*CELL, "episode"], ignore_index=True)
            write_table(self._path, self._rows)
            self._new = []

    def results(self) -> Results:
        """The episodes that are saved, in whole sets."""
        return of_run(str(self._folder), self._rows, self._manifest)


def model_key(model: str, env_id: str) -> str:
    return f"{model} on {env_id}"


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(EPISODE_COLUMNS)).astype(EPISODE_COLUMNS).fillna({"flags": ""})
