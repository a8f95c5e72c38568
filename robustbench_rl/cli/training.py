"""The commands that train: train and curriculum."""

from pathlib import Path

from robustbench_rl.cli import bcl_flags
from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.errors import UsageError
from robustbench_rl.processes import importing_libraries
from robustbench_rl.specs.catalogue import DEFENCES
from robustbench_rl.specs.command_lines import check_command
from robustbench_rl.specs.curriculum import CurriculumMachine, Schedule, bundled_recipes
from robustbench_rl.specs.learners import AGENTS, LEARNER_SETTINGS
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.specs.training import Settings, TrainingMachine, training_recipes


def configure_train(parser: Parser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE",
        help=f"A TOML file with any of these flags as keys, or one of: {', '.join(training_recipes())}. "
        "Flags override it.",
    )  # fmt: skip
    parser.add_argument("--agent", metavar="{" + ",".join(AGENTS) + "}", help="The learner. Default: the parent's.")
    parser.add_argument("--from", metavar="M", help="A parent model to go on from.")
    parser.add_argument(
        "--add-frames",
        type=int,
        metavar="N",
        help="Atari: also show the parent N older frames, which it learns to use.",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="Output folder. The same command resumes in it.")
    parser.add_argument("--dry-run", action="store_true", help="Time a few updates, and say how long the run may take.")
    parser.add_argument(
        "--robust",
        nargs="?",
        const="at",
        metavar="{" + ",".join(DEFENCES) + ",file.py:Defence}",
        help=Settings.model_fields["robust"].description,
    )
    parser.add_record("the game", LoadOptions)
    parser.add_record("the machine", TrainingMachine)
    parser.add_record(
        "all learners (defaults depend on the game; train.json records them)",
        Settings,
        without=["robust"],
        defaults=False,
    )
    for name, record in LEARNER_SETTINGS.items():
        parser.add_record(name, record, defaults=False)
    bcl_flags.add_aliases(parser, "train")


def run_train(arguments: Arguments) -> None:
    """Train an agent, from scratch or from a parent, with or without a robust loss."""
    with importing_libraries():
        from robustbench_rl.learning.normalising import wants_normaliser
        from robustbench_rl.training.estimate import duration, starts_seconds, training_seconds
        from robustbench_rl.training.hardening.verdict import Verdict
        from robustbench_rl.training.request import prepare_run

    dry_run, used = arguments.pop("dry_run", False), bcl_flags.translate(arguments, "train")
    bcl_flags.complete(arguments, used)
    job = prepare_run(arguments, dry_run)
    if dry_run:
        time = "Its stages cannot be timed ahead."
        if (seconds := training_seconds(job)) is not None:
            time = f"It may take {duration(starts_seconds(job) + seconds)} here."
        print(f"{job.settings.steps:,} steps of {job.agent} on {job.env.id}. {time}")
        return
    job.run_to_completion(show_progress=True)
    if verdict := Verdict.read(job.folder):
        print(verdict)
    in_own_box = wants_normaliser(job.env) and not job.env.eps_scale
    check = check_command(job.folder, job.settings.eps, "std" if in_own_box else job.env.eps_unit, job.threat.label)
    print(f"Wrote the model and curve.csv to {job.folder}. To check it: {check}")


def configure_curriculum(parser: Parser) -> None:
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


def run_curriculum(arguments: Arguments) -> None:
    """Harden an agent phase by phase, over a rising grid of eps."""
    dry_run = arguments.pop("dry_run", False)
    if "out" not in arguments and not dry_run:
        raise UsageError("Say where to keep the curriculum with --out DIR.")

    with importing_libraries():
        from robustbench_rl.curriculum.plan import describe_time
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
