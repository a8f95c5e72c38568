"""Play models clean and under attack, and write a leaderboard."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from robustbench_rl.agents.options import ActOptions
from robustbench_rl.attacks.options import AttackOptions
from robustbench_rl.cli import aliases
from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.eps import DEFAULT_GRID
from robustbench_rl.evaluation.settings import EvalSettings, PlaySettings
from robustbench_rl.zoo.options import LoadOptions

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_OUT = Path("results/latest")


def add_shared_flags(parser: Parser) -> None:
    parser.add_argument(
        "--model", nargs="+", action="extend", metavar="M",
        help="Zoo names or globs, checkpoints, training folders or file.py:factory; NAME=M renames one. "
        "Default: every bundled model that needs no extra.",
    )  # fmt: skip
    parser.add_argument(
        "--eps", nargs="+", action="extend", metavar="X",
        help=f"Perturbation sizes; see --eps-unit. Default: a card's own, or {' '.join(map(str, DEFAULT_GRID))}.",
    )  # fmt: skip
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"Output folder. Default: {DEFAULT_OUT}.")
    parser.add_record("loading models", LoadOptions)
    parser.add_record("ways to act", ActOptions)


def configure(parser: Parser) -> None:
    parser.add_argument(
        "--attack", nargs="+", action="extend", metavar="A",
        help="The suites standard and bcl; fgsm, pgd, ri-fgsm, ri-fgsm-multi, ri-fgsm-multi-t, apgd-ce, apgd-margin, "
        "apgd-t, minbest, minq, mad, critic, effect, lookahead, director, square, random or none; a suite file; "
        "file.py:factory; or a learned adversary, as hopper-ppo-adversary or FILE.model. Default: standard.",
    )  # fmt: skip
    add_shared_flags(parser)
    parser.add_record("playing", EvalSettings)
    parser.add_record("attack settings (or for one attack: pgd:steps=10:restarts=5)", AttackOptions)
    aliases.add_aliases(parser, "evaluate")


def run(arguments: Arguments) -> None:
    used = aliases.translate(arguments, "evaluate")
    procgen = aliases.on_procgen(arguments) or "--model-file" in used

    from robustbench_rl.api import certify, evaluate

    if figures := arguments.pop("figure", None):
        shared = {"model", "eps", "out"}.union(*(kind.model_fields for kind in (PlaySettings, LoadOptions, ActOptions)))
        for_bounds = {key: value for key, value in arguments.items() if key in shared} | {"figure": figures}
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
    from robustbench_rl.leaderboard.method_tables import method_notes, method_tables
    from robustbench_rl.leaderboard.tables import attack_table, by_game, notes, ranking_notes
    from robustbench_rl.leaderboard.text_formats import as_text

    games = by_game(leaderboard)
    explained = [*notes(leaderboard), *method_notes(leaderboard), *(n for game in games for n in ranking_notes(game))]
    print(as_text([*map(attack_table, games), *method_tables(leaderboard)], explained))
    print(f"Wrote episodes.csv, leaderboard.csv, leaderboard.md, leaderboard.tex and index.html to {out}")
