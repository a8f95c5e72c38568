"""The commands that only read: leaderboard, compare and models."""

import fnmatch
from pathlib import Path

from robustbench_rl.cli.evaluating import show
from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.errors import RunError, unknown
from robustbench_rl.specs.cards import read_card, zoo_cards

DEFAULT_OUT = Path("results/merged")


def add_group_flag(parser: Parser) -> None:
    parser.add_argument(
        "--group", nargs="+", action="extend", metavar="NAME=GLOB",
        help="Treat the models that match as training seeds of one method. Quote the glob.",
    )  # fmt: skip


def configure_leaderboard(parser: Parser) -> None:
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE", help="Result folders, or CSVs of episodes.")
    parser.add_argument(
        "--out", type=Path, default=DEFAULT_OUT, metavar="DIR", help=f"Output folder. Default: {DEFAULT_OUT}."
    )
    add_group_flag(parser)
    parser.add_argument(
        "--across", nargs="+", action="extend", metavar="NAME=GLOB",
        help="Give the models that match, one on each game, a score across games. Quote the glob.",
    )  # fmt: skip


def run_leaderboard(arguments: Arguments) -> None:
    """Merge result folders into one leaderboard: CSV, Markdown, LaTeX and HTML."""
    from robustbench_rl.results_api import merge_results

    show(merge_results(**arguments), arguments["out"])


def configure_compare(parser: Parser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="The baseline: a folder, episodes.csv or leaderboard.csv.")
    parser.add_argument("b", type=Path, metavar="B", help="The results to hold against it.")
    parser.add_argument(
        "--fail-on-regression", action="store_true",
        help="Exit 1 if a row of A is lower in B beyond noise, is missing there, or has another protocol.",
    )  # fmt: skip
    add_group_flag(parser)


def run_compare(arguments: Arguments) -> None:
    """Show what changed between two sets of results, with intervals."""
    from robustbench_rl.report.comparison import REGRESSIONS, compare
    from robustbench_rl.report.formats import as_text

    comparison = compare(arguments["a"], arguments["b"], arguments.get("group", ()))
    print(as_text(comparison.tables(), comparison.notes), flush=True)
    counts = comparison.rows["verdict"].value_counts()
    found = [f"{counts[verdict]} {verdict}" for verdict in REGRESSIONS if verdict in counts]
    if found and arguments.get("fail_on_regression"):
        raise RunError(f"Rows regressed: {', '.join(found)}.")


def configure_models(parser: Parser) -> None:
    parser.add_argument("pattern", nargs="?", metavar="NAME", help="A glob to list some, or a name to print its card.")


def run_models(arguments: Arguments) -> None:
    """List the models that can be asked for by name."""
    cards, pattern = zoo_cards(), arguments.get("pattern", "*").lower()
    if pattern in cards:
        print(cards[pattern].read_text(encoding="utf-8"), end="")
        return
    rows = [("name", "env", "agent", "weights", "description")]
    for name in fnmatch.filter(cards, pattern):
        card = read_card(cards[name])
        rows.append((name, card.env.id, card.agent, "download" if card.download else "bundled", card.description))
    if len(rows) == 1:
        raise unknown("model", pattern, cards, "See: robustbench-rl models")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
