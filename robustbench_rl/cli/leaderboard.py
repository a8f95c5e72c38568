"""Merge result folders into one leaderboard: CSV, Markdown, LaTeX and HTML."""

from pathlib import Path

from robustbench_rl.cli.evaluate import show
from robustbench_rl.cli.flags import Arguments, Parser

DEFAULT_OUT = Path("results/merged")


def add_group_flag(parser: Parser) -> None:
    parser.add_argument(
        "--group", nargs="+", action="extend", metavar="NAME=GLOB",
        help="Treat the models that match as training seeds of one method. Quote the glob.",
    )  # fmt: skip


def configure(parser: Parser) -> None:
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE", help="Result folders, or CSVs of episodes.")
    parser.add_argument(
        "--out", type=Path, default=DEFAULT_OUT, metavar="DIR", help=f"Output folder. Default: {DEFAULT_OUT}."
    )
    add_group_flag(parser)


def run(arguments: Arguments) -> None:
    from robustbench_rl.results_api import merge_results

    show(merge_results(**arguments), arguments["out"])
