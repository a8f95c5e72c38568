"""Writing a leaderboard's files."""

import re
from pathlib import Path

import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.files import claim_folder, write_atomically
from robustbench_rl.report.about import Origins
from robustbench_rl.report.bcl_tables import bcl_tables
from robustbench_rl.report.claims import CLAIMS_NOTE, claims_tables
from robustbench_rl.report.formats import Table, as_latex, as_markdown
from robustbench_rl.report.method_tables import method_notes, method_tables
from robustbench_rl.report.page import Summaries, as_html
from robustbench_rl.report.panels import Panel, panels
from robustbench_rl.report.paper_tables import PAPER_NOTES, comparisons, paper_tables
from robustbench_rl.report.tables import Game, attack_table, by_game, notes, overview, ranking_notes
from robustbench_rl.results.csv_files import write_table
from robustbench_rl.results.groups import GROUP_COLUMNS
from robustbench_rl.results.pairs import PAIR_COLUMNS
from robustbench_rl.results.schema import GROUPS, PAIRS, SCORES
from robustbench_rl.results.scores import SCORE_COLUMNS
from robustbench_rl.results.sources import EPISODES, MERGED_MANIFEST, Provenance, Results
from robustbench_rl.specs.stored import write_json

MOST_PLOTTED_GAMES = 100
_OF_METHODS = {
    "groups.csv": (GROUPS, GROUP_COLUMNS),
    "scores.csv": (SCORES, SCORE_COLUMNS),
    "pairs.csv": (PAIRS, PAIR_COLUMNS),
}
_FOR_A_PAPER = ("methods.tex", "methods.pdf")
_MOST_PANELS = 100  # beyond this the games share half as many, and each gets at least one


def write_report(folder: Path, leaderboard: pd.DataFrame, provenance: Provenance) -> dict[str, list[Panel]]:
    """Returns the page's panels by game."""
    games = by_game(leaderboard)
    origins = Origins(provenance, (row for game in games for row in game.rows))
    claims = claims_tables(games, origins)
    summaries = Summaries([*paper_tables(leaderboard), *bcl_tables(games)], [*claims, *method_tables(leaderboard)])
    attacks = [attack_table(game) for game in games]
    explained = [*notes(leaderboard), *[CLAIMS_NOTE] * len(claims), *method_notes(leaderboard)]

    def of_games(aside: bool) -> list[Table]:
        return [
            table
            for game, own in zip(games, attacks, strict=True)
            if game.is_aside == aside
            for table in (*(overview(game, section) for section in game.sections if section.met), own)
        ]

    tables = [*summaries.opening, *of_games(aside=False), *summaries.later, *of_games(aside=True)]
    footnotes = explained + [note for game in games for note in ranking_notes(game)]
    plotted, unplotted = _panels(games, leaderboard)
    plots = {title: [(panel, _draw([panel], own, "svg")[0]) for panel in own] for title, own in plotted.items()}
    write_table(folder / "leaderboard.csv", pd.DataFrame(leaderboard))
    write_atomically(folder / "leaderboard.md", as_markdown(tables, footnotes))
    write_atomically(folder / "leaderboard.tex", as_latex(tables, footnotes))
    page = as_html(games, attacks, summaries, explained, plots, unplotted, provenance, origins)
    write_atomically(folder / "index.html", page)
    return plotted


def _panels(games: list[Game], leaderboard: pd.DataFrame) -> tuple[dict[str, list[Panel]], dict[str, int]]:
    """By game: the panels that are drawn, and how many lines are left out."""
    wanted = {game.title: panels(game, leaderboard.attrs.get(GROUPS, ())) for game in games}
    each = _MOST_PANELS if sum(map(len, wanted.values())) <= _MOST_PANELS else max(_MOST_PANELS // 2 // len(games), 1)
    drawn = {title: own[:each] for title, own in list(wanted.items())[:MOST_PLOTTED_GAMES] if own}
    left_out = {title: own[len(drawn.get(title, ())) :] for title, own in wanted.items()}
    return drawn, {title: sum(len(panel.curves) for panel in own) for title, own in left_out.items()}


def _draw(shown: list[Panel], beside: list[Panel], *formats: str) -> list[bytes]:
    from robustbench_rl.report.plots import draw  # matplotlib is slow to import, and many runs have no plot

    return draw(shown, beside, *formats)


def write_merged(folder: Path, results: Results, leaderboard: pd.DataFrame) -> None:
    """A folder that can itself be merged or compared, with each game's plot as files too."""
    with claim_folder(folder, MERGED_MANIFEST):
        start_merged(folder)
        write_merged_files(folder, results, leaderboard)


def start_merged(folder: Path) -> None:
    """Mark a folder as one of merged results, unless files of the user's would then be overwritten."""
    if not (folder / MERGED_MANIFEST).exists():
        for name in (EPISODES, "leaderboard.csv", "index.html", *_OF_METHODS, *_FOR_A_PAPER):
            if (folder / name).exists():
                raise UsageError(f"{folder} has a file {name} that would be lost. Choose another --out.")
        write_json("leaderboard", folder / MERGED_MANIFEST, {})


def write_merged_files(folder: Path, results: Results, leaderboard: pd.DataFrame) -> None:
    write_json("leaderboard", folder / MERGED_MANIFEST, results.provenance.plain())
    write_table(folder / EPISODES, results.episodes)
    for name, (key, columns) in _OF_METHODS.items():
        if (rows := leaderboard.attrs.get(key)) or (key == PAIRS and leaderboard.attrs.get(GROUPS)):
            write_table(folder / name, pd.DataFrame(rows, columns=list(columns)))
        else:  # an earlier one would pass for current
            (folder / name).unlink(missing_ok=True)
    _write_for_a_paper(folder, leaderboard)
    named = set[str]()
    for title, own in write_report(folder, leaderboard, results.provenance).items():
        name = title.partition(", eps in")[0]
        stem = "plot-" + re.sub("[^a-z0-9]+", "-", (title if name in named else name).lower())[:100]
        named.add(name)
        for suffix, image in zip(("svg", "pdf"), _draw(own, own, "svg", "pdf"), strict=True):
            write_atomically(folder / f"{stem}.{suffix}", image)


def _write_for_a_paper(folder: Path, leaderboard: pd.DataFrame) -> None:
    table, figure = (folder / name for name in _FOR_A_PAPER)
    if found := list(comparisons(leaderboard)):
        from robustbench_rl.report.paper_plots import as_pdf

        write_atomically(table, as_latex(paper_tables(leaderboard), PAPER_NOTES))
        write_atomically(figure, as_pdf(found))
    else:
        table.unlink(missing_ok=True)
        figure.unlink(missing_ok=True)
