"""An output folder: what was asked for, and the episodes played so far."""

import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.results.csv_files import read_episodes, write_table
from robustbench_rl.results.manifest import RUN_MANIFEST, Manifest, read_manifest
from robustbench_rl.results.schema import CELL, EPISODE_COLUMNS, Cell
from robustbench_rl.results.sources import EPISODES, Results, of_run
from robustbench_rl.schema import differences
from robustbench_rl.specs.stored import write_json
from robustbench_rl.user_code.fingerprints import changes_between

_SAVE_SECONDS = 2.0


class Store:
    """The caller must hold the folder's lock. With `report`, leaderboard.csv gets each row as it finishes."""

    def __init__(self, folder: Path, report: bool) -> None:
        self.folder, self._path, self._report = folder, folder / EPISODES, report
        stored = read_manifest(folder)
        if stored is None and self._path.exists():
            raise UsageError(
                f"{folder} has an episodes.csv but no {RUN_MANIFEST} to say how it was made. Choose another --out."
            )
        self._manifest = stored or Manifest()
        self._rows = read_episodes(self._path) if self._path.exists() else _frame([])
        self._manifest.check_rows(self._rows, str(self._path))
        self._played = {Cell(*key): set(rows) for key, rows in self._rows.groupby(CELL)["episode"]}
        self._manifest = self._manifest.without_unplayed(self._played)
        self._new: list[dict[str, Any]] = []
        self._blind: dict[Cell, Mapping[str, Sequence[float]]] = {}
        self._blind_unsaved, self._next_save = False, 0.0
        self._finished: list[Cell] = []  # since the last report
        self._next_report = time.monotonic() + _SAVE_SECONDS  # a short run writes its table once

    def precision(self, cell: Cell) -> str | None:
        """The precision of the attack's search in the cell's episodes so far."""
        return self._manifest.precisions.get(cell)

    def admit(self, request: Manifest, with_chance: Collection[Cell]) -> None:
        """Record a request, or refuse it if its rows could not stand beside those already here.

        `with_chance` are the cells whose result would differ if their attack could see future random draws.
        """
        manifest = self._manifest
        changes = [
            f"{name}: {change}"
            for section, entries in request.identity.items()
            for name, entry in entries.items()
            for change in differences(manifest.identity[section].get(name, entry), entry)
        ]
        changes += [
            f"{cell.attack}: precision was {before}, now {now}"
            for cell, now in request.precisions.items()
            if (before := self.precision(cell)) not in (None, now)
        ]
        changes += [
            f"{cell.attack} saw the future random draws of {cell.model} on {cell.env}, which it now cannot"
            for cell in manifest.with_foresight.intersection(with_chance)
        ]
        if changes := changes or changes_between(manifest.fingerprints, request.fingerprints):
            named = "; ".join(dict.fromkeys(changes))
            raise UsageError(
                f"{self.folder} holds results that these would not be comparable with ({named}). Choose another --out."
            )
        for section, entries in request.identity.items():
            manifest.identity[section] |= entries
        manifest.with_foresight -= request.asked.keys()  # no chance bears on these
        for cell, sizes in request.asked.items():
            manifest.asked[cell] = sorted({*manifest.asked.get(cell, []), *sizes})
        manifest.precisions |= request.precisions
        manifest.fingerprints = request.fingerprints | manifest.fingerprints
        manifest.inapplicable = sorted({*manifest.inapplicable, *request.inapplicable})
        manifest.suites = sorted({*manifest.suites, *request.suites})
        manifest.about |= request.about
        manifest.machines += [machine for machine in request.machines if machine not in manifest.machines]
        write_json("evaluation", self.folder / RUN_MANIFEST, manifest.plain())

    def missing(self, cell: Cell, episodes: int) -> list[int]:
        played = self._played.get(cell, set())
        return [episode for episode in range(episodes) if episode not in played]

    def add(self, cell: Cell, episode: int, values: Mapping[str, Any]) -> None:
        played = self._played.setdefault(cell, set())
        if episode not in played:  # a job that starts over reports its episodes again
            self._new.append(cell._asdict() | {"episode": episode, **values})
            played.add(episode)
            if len(played) in self._manifest.asked[cell] and not self.missing(cell, len(played)):
                self._finished.append(cell)

    def episodes_without_baseline(self, clean: Cell, requested: int) -> int:
        """How many blind episodes the cell needs: none, or all, since more episodes may have another best player."""
        episodes = max([requested, *(count for count in self._manifest.asked[clean] if not self.missing(clean, count))])
        stored = self._rows.loc[self._clean_rows(clean), "blind_return"].count() if len(self._rows) else 0
        return 0 if stored >= episodes else episodes

    def add_baseline(self, clean: Cell, columns: Mapping[str, Sequence[float]]) -> None:
        self._blind[clean], self._blind_unsaved = columns, True

    def _clean_rows(self, cell: Cell) -> "pd.Series[bool]":
        return (self._rows[CELL] == list(cell)).all(axis=1)

    def save_if_due(self) -> list[tuple[Cell, "pd.Series[float]"]]:
        """Save, if it is time to. Returns the newly finished rows, each with its returns."""
        if (started := time.monotonic()) >= self._next_save and self._new:
            self.save()
            self._next_save = _next_after(started)
        if not self._finished or (started := time.monotonic()) < self._next_report:
            return []
        self.save()
        results, finished, self._finished = self.results(), self._finished, []
        if self._report:
            write_table(self.folder / "leaderboard.csv", results.leaderboard())
        returns = results.episodes.groupby(CELL)["return"]
        self._next_report = _next_after(started)
        return [(cell, returns.get_group(cell)) for cell in finished]

    def save(self) -> None:
        if self._new or (self._blind_unsaved and len(self._rows)):
            rows = pd.concat([self._rows, _frame(self._new)]).drop_duplicates([*CELL, "episode"])
            self._rows = rows.sort_values([*CELL, "episode"], ignore_index=True)
            for cell, columns in self._blind.items():
                episodes = self._rows.loc[own := self._clean_rows(cell), "episode"]
                for name, returns in columns.items():
                    self._rows.loc[own, name] = episodes.map(dict(enumerate(returns)))
            write_table(self._path, self._rows)
            self._new, self._blind_unsaved = [], False

    def results(self) -> Results:
        """The episodes that are saved, in whole sets."""
        return of_run(str(self.folder), self._rows, self._manifest)


def _next_after(started: float) -> float:
    """A large file is rewritten less often, so that saving stays a small share of the run."""
    return time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - started))


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(EPISODE_COLUMNS)).astype(EPISODE_COLUMNS).fillna({"flags": ""})
