"""The exported functions that only read results, and so need no torch."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.report import comparison
from robustbench_rl.report.files import write_merged
from robustbench_rl.results.groups import Globs, members
from robustbench_rl.results.merging import merge
from robustbench_rl.results.methods import with_groups
from robustbench_rl.results.schema import REMARKS
from robustbench_rl.results.sources import read_results

Location = str | os.PathLike[str]


def merge_results(
    sources: Location | Iterable[Location], *, out: Location | None = None, group: Globs = (), across: Globs = ()
) -> pd.DataFrame:
    """One leaderboard from result folders and episode CSVs. With `out`, its files are written to that folder.

    `group` maps a method's name to a glob that matches its training seeds. The rows of groups.csv, pairs.csv and
    scores.csv are then in `attrs["groups"]`, `attrs["pairs"]` and `attrs["scores"]`. `across` maps a name to a glob
    that matches one method's model on each game, which gives it a score across games and nothing else.
    """
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not paths:
        raise UsageError("Name at least one result folder or episodes.csv.")
    results = merge([read_results(Path(path)) for path in paths])
    leaderboard = results.leaderboard()
    group_of, method_of = (members(globs, leaderboard["model"].unique()) for globs in (group, across))
    leaderboard = with_groups(results, leaderboard, group_of, {}, method_of)
    if out is not None:
        write_merged(Path(out), results, leaderboard)
    return leaderboard


def compare(a: Location, b: Location, *, group: Globs = ()) -> pd.DataFrame:
    """The rows of two result folders or CSVs side by side. `attrs["remarks"]` names what differs in their making."""
    rows, notes = comparison.compare(Path(a), Path(b), group)
    rows.attrs[REMARKS] = notes
    return rows
