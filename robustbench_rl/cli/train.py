"""Train an agent, from scratch or from a parent, with or without a robust loss."""

from pathlib import Path

from robustbench_rl.cli import aliases, bcl_training
from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.command_lines import check_command
from robustbench_rl.training.defences.registry import DEFENCES
from robustbench_rl.training.settings.learners import AGENTS, LEARNER_SETTINGS
from robustbench_rl.training.settings.options import TrainingMachine, training_recipes
from robustbench_rl.training.settings.shared import Settings
from robustbench_rl.zoo.options import LoadOptions


def configure(parser: Parser) -> None:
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
    aliases.add_aliases(parser, "train")


def run(arguments: Arguments) -> None:
    from robustbench_rl.training.estimate import duration, training_seconds
    from robustbench_rl.training.hardening.verdict import Verdict
    from robustbench_rl.training.request import prepare_run

    dry_run, used = arguments.pop("dry_run", False), aliases.translate(arguments, "train")
    bcl_training.complete(arguments, used)
    job = prepare_run(arguments, dry_run)
    if dry_run:
        seconds = training_seconds(job)
        time = "Its stages cannot be timed ahead." if seconds is None else f"It may take {duration(seconds)} here."
        print(f"{job.settings.steps:,} steps of {job.agent} on {job.env.id}. {time}")
        return
    job.to_the_end(show_progress=True)
    if verdict := Verdict.read(job.folder):
        print(verdict)
    check = check_command(job.folder, job.settings.eps, job.env.eps_unit)
    print(f"Wrote the model and curve.csv to {job.folder}. To check it: {check}")
