"""The command that runs a study."""

from pathlib import Path

from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.errors import RunError, UsageError
from robustbench_rl.processes import importing_libraries
from robustbench_rl.specs.evaluation import Hardware
from robustbench_rl.specs.study import bundled_studies


def configure_study(parser: Parser) -> None:
    parser.add_argument("study", metavar="FILE", help=f"A TOML file, or one of: {', '.join(bundled_studies())}.")
    parser.add_argument("--out", type=Path, metavar="DIR", help="Output folder. The same command resumes in it.")
    parser.add_argument("--dry-run", action="store_true", help="Check the file, and say how long the rest may take.")
    parser.add_record("the machine", Hardware)


def run_study(arguments: Arguments) -> None:
    """Train and evaluate several methods from several seeds, and write a paper's table."""
    dry_run, out = arguments.pop("dry_run", False), arguments.pop("out", None)
    if not (out or dry_run):
        raise UsageError("Say where to keep the study with --out DIR.")
    with importing_libraries():
        from robustbench_rl.report.formats import as_text, with_best_starred
        from robustbench_rl.report.paper_tables import PAPER_NOTES, paper_tables
        from robustbench_rl.results.schema import FAILURES
        from robustbench_rl.study import conduct

    if dry_run:
        print(conduct.time_study(out=out, **arguments))
        return
    leaderboard = conduct.run_study(out=out, progress=True, **arguments)
    print(as_text(map(with_best_starred, paper_tables(leaderboard)), ["* marks the best mean.", *PAPER_NOTES]))
    print(
        f"Wrote methods.tex, methods.pdf, pairs.csv, groups.csv and each run's figures in index.html to {out}",
        flush=True,
    )
    if failures := leaderboard.attrs[FAILURES]:
        raise RunError(f"{len(failures)} of the study's runs failed. The same command tries them again.")
