"""An output folder: what was asked for, and the episodes played so far."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.files import write_json
from robustbench_rl.fingerprints import change_between
from robustbench_rl.leaderboard.columns import CELL, EPISODE_COLUMNS, Cell, model_key
from robustbench_rl.leaderboard.csv_files import read_episodes, write_table
from robustbench_rl.leaderboard.manifest import RUN_MANIFEST, Manifest, read_manifest
from robustbench_rl.leaderboard.sources import EPISODES, Results, of_run
from robustbench_rl.schema import differences

_SAVE_SECONDS = 2.0
_SECTIONS = ("envs", "models", "attacks")


class Store:
    """The caller must hold the folder's lock. With `report`, leaderboard.csv gets each row as it finishes."""

    def __init__(self, folder: Path, report: bool) -> None:
        self._folder, self._path, self._report = folder, folder / EPISODES, report
        stored = read_manifest(folder)
        if stored is None and self._path.exists():
            raise UsageError(
                f"{folder} has an episodes.csv but no {RUN_MANIFEST} to say how it was made. Choose another --out."
            )
        self._manifest = stored or Manifest()
        self._rows = read_episodes(self._path) if self._path.exists() else _frame([])
        self._manifest.check_rows(self._rows, str(self._path))
        self._played = {Cell(*key): set(rows) for key, rows in self._rows.groupby(CELL)["episode"]}
        self._forget_unplayed()
        self._new: list[dict[str, Any]] = []
        self._blind: dict[Cell, Sequence[float]] = {}
        self._blind_unsaved, self._next_save = False, 0.0
        self._finished: list[Cell] = []  # since the last report
        self._next_report = time.monotonic() + _SAVE_SECONDS  # a short run writes its table once

    def _forget_unplayed(self) -> None:
        """A model or attack that failed before its first episode may be mended and tried again."""
        manifest = self._manifest
        manifest.asked = {cell: sizes for cell, sizes in manifest.asked.items() if cell in self._played}
        manifest.precisions = {cell: used for cell, used in manifest.precisions.items() if cell in self._played}
        manifest.with_foresight &= self._played.keys()
        manifest.fingerprints = {
            subject: found for subject, found in manifest.fingerprints.items() if any(map(subject.covers, self._played))
        }
        used = {name for cell in self._played for name in (cell.env, cell.attack, model_key(cell.model, cell.env))}
        for section in _SECTIONS:
            manifest.identity[section] = {
                name: each for name, each in manifest.identity[section].items() if name in used
            }
        manifest.about = {name: each for name, each in manifest.about.items() if name in used}
        manifest.suites = [suite for suite in manifest.suites if suite.env in used]

    def precision(self, cell: Cell) -> str | None:
        """That of the search in the episodes already played."""
        return self._manifest.precisions.get(cell)

    def admit(self, plan: EvaluationPlan, precisions: Mapping[Cell, str], machine: dict[str, Any]) -> None:
        """Record a request, or refuse it if its rows could not stand beside those already here."""
        manifest = self._manifest
        changes = [
            f"{name}: {change}"
            for section in _SECTIONS
            for name, entry in plan.identity[section].items()
            for change in differences(manifest.identity[section].get(name, entry), entry)
        ]
        changes += [
            f"{cell.attack}: precision was {before}, now {now}"
            for cell, now in precisions.items()
            if (before := self.precision(cell)) not in (None, now)
        ]
        changes += [
            f"{cell.attack} saw the future random draws of {cell.model} on {cell.env}, which it now cannot"
            for cell, job in plan.cells.items()
            if cell in manifest.with_foresight and job.method.could_foresee(job)
        ]
        changes = changes or [
            f"{subject}: {change}"
            for subject, found in plan.fingerprints.items()
            if (change := change_between(manifest.fingerprints.get(subject), found))
        ]
        if changes:
            named = "; ".join(dict.fromkeys(changes))
            raise UsageError(
                f"{self._folder} holds results that these would not be comparable with ({named}). Choose another --out."
            )
        for section in _SECTIONS:
            manifest.identity[section] |= plan.identity[section]
        manifest.with_foresight -= plan.cells.keys()  # no chance bears on these
        for cell in plan.cells:
            manifest.asked[cell] = sorted({*manifest.asked.get(cell, []), plan.settings.episodes})
        manifest.precisions |= precisions
        manifest.fingerprints = plan.fingerprints | manifest.fingerprints
        manifest.inapplicable = sorted({*manifest.inapplicable, *plan.inapplicable})
        manifest.suites = sorted({*manifest.suites, *plan.suites})
        manifest.about |= plan.about
        if machine not in manifest.machines:
            manifest.machines.append(machine)
        write_json(self._folder / RUN_MANIFEST, manifest.plain())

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
        """0 if a clean cell has its blind baseline. Else all its episodes, since more may have another best player."""
        episodes = max([requested, *(count for count in self._manifest.asked[clean] if not self.missing(clean, count))])
        return 0 if self._rows.loc[self._clean_rows(clean), "blind_return"].count() >= episodes else episodes

    def add_baseline(self, clean: Cell, returns: Sequence[float]) -> None:
        self._blind[clean], self._blind_unsaved = returns, True

    def _clean_rows(self, cell: Cell) -> "pd.Series[bool]":
        rows = self._rows
        return (rows["env"] == cell.env) & (rows["model"] == cell.model) & (rows["attack"] == cell.attack)

    def save_if_due(self) -> list[tuple[Cell, "pd.Series[float]"]]:
        """Gives the rows that it adds to the table, each with its returns."""
        if (started := time.monotonic()) >= self._next_save and self._new:
            self.save()
            self._next_save = _next_after(started)
        if not self._finished or (started := time.monotonic()) < self._next_report:
            return []
        self.save()
        results, finished, self._finished = self.results(), self._finished, []
        if self._report:
            write_table(self._folder / "leaderboard.csv", results.leaderboard())
        returns = results.episodes.groupby(CELL)["return"]
        self._next_report = _next_after(started)
        return [(cell, returns.get_group(cell)) for cell in finished]

    def save(self) -> None:
        if self._new or (self._blind_unsaved and len(self._rows)):
            rows = pd.concat([self._rows, _frame(self._new)]).drop_duplicates([*CELL, "episode"])
            self._rows = rows.sort_values([*CELL, "episode"], ignore_index=True)
            for cell, returns in self._blind.items():
                own = self._clean_rows(cell)
                self._rows.loc[own, "blind_return"] = self._rows.loc[own, "episode"].map(dict(enumerate(returns)))
            write_table(self._path, self._rows)
            self._new, self._blind_unsaved = [], False

    def results(self) -> Results:
        """The episodes that are saved, in whole sets."""
        return of_run(str(self._folder), self._rows, self._manifest)


def _next_after(started: float) -> float:
    """A large file is rewritten less often, so that saving stays a small share of the run."""
    return time.monotonic() + max(_SAVE_SECONDS, 20 * (time.monotonic() - started))


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(EPISODE_COLUMNS)).astype(EPISODE_COLUMNS).fillna({"flags": ""})
