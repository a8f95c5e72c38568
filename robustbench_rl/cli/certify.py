"""Bound what any attack could do, and add the figures to a leaderboard."""

from typing import get_args

from robustbench_rl.cli.evaluate import add_shared_flags, report
from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.evaluation.settings import CertifySettings, Figure


def configure(parser: Parser) -> None:
    parser.add_argument(
        "--figure", nargs="+", action="extend", metavar="F", help=f"Any of {', '.join(get_args(Figure))}. Default: all."
    )
    add_shared_flags(parser)
    parser.add_record("playing", CertifySettings)


def run(arguments: Arguments) -> None:
    from robustbench_rl.api import certify

    report(certify, arguments)
