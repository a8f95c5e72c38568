"""Show what changed between two sets of results, with intervals."""

from pathlib import Path

from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.cli.leaderboard import add_group_flag
from robustbench_rl.errors import RunError


def configure(parser: Parser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="The baseline: a folder, episodes.csv or leaderboard.csv.")
    parser.add_argument("b", type=Path, metavar="B", help="The results to hold against it.")
    parser.add_argument(
        "--fail-on-regression", action="store_true",
        help="Exit 1 if a row of A is lower in B beyond noise, is missing there, or has another protocol.",
    )  # fmt: skip
    add_group_flag(parser)


def run(arguments: Arguments) -> None:
    from robustbench_rl.leaderboard.comparison import REGRESSIONS, compare
    from robustbench_rl.leaderboard.text_formats import as_text

    comparison = compare(arguments["a"], arguments["b"], arguments.get("group", ()))
    print(as_text(comparison.tables(), comparison.notes), flush=True)
    counts = comparison.rows["verdict"].value_counts()
    found = [f"{counts[verdict]} {verdict}" for verdict in REGRESSIONS if verdict in counts]
    if found and arguments.get("fail_on_regression"):
        raise RunError(f"Rows regressed: {', '.join(found)}.")
