"""The exported functions that only read results, and so need no torch."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.leaderboard import comparison
from robustbench_rl.leaderboard.merging import merge
from robustbench_rl.leaderboard.report import write_merged
from robustbench_rl.leaderboard.sources import read_results
from robustbench_rl.leaderboard.tables import REMARKS

Location = str | os.PathLike[str]


def merge_results(sources: Location | Iterable[Location], *, out: Location | None = None) -> pd.DataFrame:
    """One leaderboard from result folders and episode CSVs. With `out`, its files are written to that folder."""
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not paths:
        raise UsageError("Name at least one result folder or episodes.csv.")
    results = merge([read_results(Path(path)) for path in paths])
    leaderboard = results.leaderboard()
    if out is not None:
        write_merged(Path(out), results, leaderboard)
    return leaderboard


def compare(a: Location, b: Location) -> pd.DataFrame:
    """The rows of two result folders or CSVs side by side. `attrs["remarks"]` names what differs in their making."""
    rows, notes = comparison.compare(Path(a), Path(b))
    rows.attrs[REMARKS] = notes
    return rows
