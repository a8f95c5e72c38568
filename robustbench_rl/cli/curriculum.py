"""Harden an agent phase by phase, over a rising grid of eps."""

from pathlib import Path

from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.curriculum.recipe import CurriculumMachine, Schedule, bundled_recipes
from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.options import LoadOptions


def configure(parser: Parser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE",
        help=f"A TOML file, or one of: {', '.join(bundled_recipes())}. "
        "Default: the one for the parent's game and agent.",
    )  # fmt: skip
    parser.add_argument("--from", metavar="M", help="The model to start from.")
    parser.add_argument("--agent", metavar="{dqn,ppo}", help="The learner, for a parent that has no card.")
    parser.add_argument("--out", type=Path, metavar="DIR", help="Output folder. The same command resumes in it.")
    parser.add_argument("--dry-run", action="store_true", help="Print the plan, and how long it may take here.")
    parser.add_argument("--robust", metavar="X", help="Another name for --loss, as in train.")
    parser.add_record("the curriculum (these override the recipe)", Schedule, defaults=False)
    parser.add_record("loading the parent", LoadOptions)
    parser.add_record("the machine", CurriculumMachine)


def run(arguments: Arguments) -> None:
    dry_run = arguments.pop("dry_run", False)
    if "out" not in arguments and not dry_run:
        raise UsageError("Say where to keep the curriculum with --out DIR.")

    from robustbench_rl.curriculum.estimate import describe_time
    from robustbench_rl.curriculum.report import conclusion
    from robustbench_rl.curriculum.request import make_plan
    from robustbench_rl.curriculum.run import check_presumption, follow_plan

    plan = make_plan(arguments)
    print(plan.describe(), flush=True)
    if dry_run:
        check_presumption(plan)
        print(describe_time(plan))
    else:
        print(conclusion(follow_plan(plan, show_progress=True), plan))
