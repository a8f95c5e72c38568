"""Writing a leaderboard's files."""

import re
from itertools import islice
from pathlib import Path

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.files import claim_folder, write_atomically, write_json
from robustbench_rl.leaderboard.csv_files import write_table
from robustbench_rl.leaderboard.manifest import RUN_FORMAT
from robustbench_rl.leaderboard.page import as_html
from robustbench_rl.leaderboard.plots import return_plot
from robustbench_rl.leaderboard.sources import EPISODES, MERGED_MANIFEST, Provenance, Results
from robustbench_rl.leaderboard.tables import game_tables, games, notes
from robustbench_rl.leaderboard.text_formats import as_latex, as_markdown

MOST_PLOTS = 100


def write_report(folder: Path, leaderboard: pd.DataFrame, provenance: Provenance) -> dict[str, bytes]:
    """Returns the page's plots by game."""
    tables, explained = game_tables(leaderboard), list(notes(leaderboard))
    plots = {title: svg for title, rows in islice(games(leaderboard), MOST_PLOTS) if (svg := return_plot(title, rows))}
    write_table(folder / "leaderboard.csv", leaderboard)
    write_atomically(folder / "leaderboard.md", as_markdown(tables, explained))
    write_atomically(folder / "leaderboard.tex", as_latex(tables, explained))
    write_atomically(folder / "index.html", as_html(leaderboard, tables, explained, plots, provenance))
    return plots


def write_merged(folder: Path, results: Results, leaderboard: pd.DataFrame) -> None:
    """A folder that can itself be merged or compared, with each plot as a file too."""
    with claim_folder(folder, MERGED_MANIFEST):
        if not (folder / MERGED_MANIFEST).exists():
            for name in (EPISODES, "leaderboard.csv", "index.html"):
                if (folder / name).exists():
                    raise UsageError(f"{folder} has a file {name} that would be lost. Choose another --out.")
        write_json(folder / MERGED_MANIFEST, {"format": RUN_FORMAT, **results.provenance.plain()})
        write_table(folder / EPISODES, results.episodes)
        for title, svg in write_report(folder, leaderboard, results.provenance).items():
            write_atomically(folder / f"plot-{re.sub('[^a-z0-9]+', '-', title.lower())[:100]}.svg", svg)
