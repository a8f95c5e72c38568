"""The commands that play models: evaluate, certify and watch."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from robustbench_rl.cli import bcl_flags
from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.eps import AUTO, DEFAULT_GRID
from robustbench_rl.processes import importing_libraries
from robustbench_rl.specs.attacks import AttackOptions, bundled_suites
from robustbench_rl.specs.catalogue import ATTACKS, CORRUPTION_THREATS, CORRUPTIONS, LINF, help_for
from robustbench_rl.specs.evaluation import CertifySettings, EvalSettings, Figure, PlaySettings, WatchSettings
from robustbench_rl.specs.loading import ActOptions, LoadOptions
from robustbench_rl.specs.threats import THREAT_HELP

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_OUT = Path("results/latest")


def add_shared_flags(parser: Parser) -> None:
    parser.add_argument(
        "--model", nargs="+", action="extend", metavar="M",
        help="Zoo names or globs, checkpoints, training folders or file.py:factory; NAME=M renames one. "
        "Default: every bundled model whose eps is in 1/255.",
    )  # fmt: skip
    parser.add_argument(
        "--eps", nargs="+", action="extend", metavar="X",
        help=f"Perturbation sizes; see --eps-unit and --threat. Default: a card's own, or "
        f"{' '.join(map(str, DEFAULT_GRID))}. With evaluate, {AUTO} finds the eps at which each model breaks.",
    )  # fmt: skip
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"Output folder. Default: {DEFAULT_OUT}.")
    parser.add_record("loading models", LoadOptions)
    parser.add_record("ways to act", ActOptions)


def configure_evaluate(parser: Parser) -> None:
    parser.add_argument(
        "--attack", nargs="+", action="extend", metavar="A",
        help=f"Default: standard. The suites {' and '.join(bundled_suites())}; none; a suite file; "
        f"file.py:factory; a learned adversary, as hopper-ppo-adversary or FILE.model; or any of these. "
        f"{help_for(ATTACKS)}",
    )  # fmt: skip
    add_shared_flags(parser)
    parser.add_argument(
        "--threat", nargs="+", action="extend", metavar="T",
        help=f"{THREAT_HELP} {CORRUPTIONS} stands for those of {', '.join(CORRUPTION_THREATS)} that fit the game. "
        f"Default: {LINF}.",
    )  # fmt: skip
    parser.add_record("playing", EvalSettings, without=["threat"])
    parser.add_record("attack settings (or for one attack: pgd:steps=10:restarts=5)", AttackOptions)
    bcl_flags.add_aliases(parser, "evaluate")


def run_evaluate(arguments: Arguments) -> None:
    """Play models clean and under attack, and write a leaderboard."""
    used = bcl_flags.translate(arguments, "evaluate")
    procgen = bcl_flags.on_procgen(arguments) or "--model-file" in used

    with importing_libraries():
        from robustbench_rl.api import certify, evaluate

    if figures := arguments.pop("figure", None):
        shared = {"model", "eps", "out"}.union(*(kind.model_fields for kind in (PlaySettings, LoadOptions, ActOptions)))
        for_bounds = {key: value for key, value in arguments.items() if key in shared} | {"figure": figures}
        if "threat" in for_bounds:
            for_bounds["threat"] = for_bounds["threat"][-1]
        if procgen:
            for_bounds.setdefault("eps", [1])
        if "attack" not in arguments:
            report(certify, for_bounds)
            return
        for_bounds.setdefault("out", DEFAULT_OUT)
        certify(progress=True, **for_bounds)
    if procgen and "--pgd" in used:
        arguments.setdefault("eps", [10, 20])
    report(evaluate, arguments)


def report(measure: "Callable[..., pd.DataFrame]", arguments: Arguments) -> None:
    out = arguments.setdefault("out", DEFAULT_OUT)
    show(measure(progress=True, **arguments), out)


def show(leaderboard: "pd.DataFrame", out: Path) -> None:
    from robustbench_rl.report.formats import as_text, with_best_starred
    from robustbench_rl.report.method_tables import method_notes, method_tables
    from robustbench_rl.report.paper_tables import paper_tables
    from robustbench_rl.report.tables import attack_table, by_game, notes, ranking_notes

    games = by_game(leaderboard)
    explained = [*notes(leaderboard), *method_notes(leaderboard), *(n for game in games for n in ranking_notes(game))]
    print(
        as_text(
            [
                *map(with_best_starred, paper_tables(leaderboard)),
                *map(attack_table, games),
                *method_tables(leaderboard),
            ],
            explained,
        )
    )
    print(f"Wrote episodes.csv, leaderboard.csv, leaderboard.md, leaderboard.tex and index.html to {out}")


def configure_certify(parser: Parser) -> None:
    parser.add_argument(
        "--figure",
        nargs="+",
        action="extend",
        metavar="F",
        help=f"Any of {', '.join(get_args(Figure))}. Default: all that apply.",
    )
    add_shared_flags(parser)
    parser.add_record("playing", CertifySettings)


def run_certify(arguments: Arguments) -> None:
    """Bound what any attack could do, and add the figures to a leaderboard."""
    with importing_libraries():
        from robustbench_rl.api import certify

    report(certify, arguments)


def configure_watch(parser: Parser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help="One model, as for evaluate.")
    parser.add_argument("--attack", metavar="A", help="One attack. Default: pgd, or a quick one that suits the threat.")
    parser.add_argument("--eps", metavar="X", help="See --eps-unit. Default: the least that evaluate would take.")
    parser.add_argument("--out", type=Path, default=Path("watch.gif"), metavar="FILE", help="Default: watch.gif.")
    parser.add_record("loading models", LoadOptions)
    parser.add_record("ways to act", ActOptions)
    parser.add_record("playing", WatchSettings, without=["episodes", "workers", "cluster", "cache", "skip_certified"])


def run_watch(arguments: Arguments) -> None:
    """Write a GIF of one attacked episode: the true frame, the attacked frame and the perturbation."""
    with importing_libraries():
        from robustbench_rl.api import watch

    episode = watch(**arguments)
    end = "was cut off after" if episode.truncated else "lasted"
    print(f"Wrote {arguments['out']}. The episode {end} {episode.length} steps, with a return of {episode.total:g}.")
