"""Train an agent, from scratch or from a parent, with or without a robust loss."""

import sys
from pathlib import Path

from pydantic import PositiveInt

from robustbench_rl.cli import aliases
from robustbench_rl.cli.flags import Arguments, Parser, command_line, take
from robustbench_rl.eps import parse_typed_eps
from robustbench_rl.errors import UsageError
from robustbench_rl.schema import Record, bundled_files, read_recipe
from robustbench_rl.training.agent_settings import AGENTS, LEARNER_SETTINGS
from robustbench_rl.training.settings import Settings
from robustbench_rl.zoo.options import LoadOptions


class Machine(Record):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    threads: PositiveInt | None = None
    """CPU threads (default: every core for nature and impala; else one, and the other cores step Atari games)."""


RECIPE_FORMAT = 1
_NOT_SETTINGS = {"agent": str, "from": str, "out": Path}


def _recipes() -> dict[str, Path]:
    return bundled_files("recipes", "train")


def configure(parser: Parser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE",
        help=f"A TOML file with any of these flags as keys, or one of: {', '.join(_recipes())}. Flags override it.",
    )  # fmt: skip
    parser.add_argument("--agent", metavar="{" + ",".join(AGENTS) + "}", help="The learner. Default: the parent's.")
    parser.add_argument("--from", metavar="M", help="A parent model to go on from.")
    parser.add_argument("--out", type=Path, metavar="DIR", help="Output folder. The same command resumes in it.")
    parser.add_argument(
        "--robust",
        nargs="?",
        const="at",
        type=str.lower,
        metavar="{at,radial,distill}",
        help=Settings.model_fields["robust"].description,
    )
    parser.add_record("the game", LoadOptions)
    parser.add_record("the machine", Machine)
    parser.add_record(
        "all learners (defaults depend on the game; train.json records them)",
        Settings,
        without=["robust"],
        defaults=False,
    )
    for name, record in LEARNER_SETTINGS.items():
        parser.add_record(name, record, defaults=False)
    aliases.add_aliases(parser, "train")


def _recipe_arguments(reference: str) -> Arguments:
    values = read_recipe(reference, _recipes(), RECIPE_FORMAT)
    for key in ("format", "description"):
        values.pop(key, None)
    return values | {key: kind(str(values[key])) for key, kind in _NOT_SETTINGS.items() if key in values}


def run(arguments: Arguments) -> None:
    aliases.complete_training(arguments, aliases.translate(arguments, "train"))
    if "recipe" in arguments:
        arguments = _recipe_arguments(arguments.pop("recipe")) | arguments
    if "out" not in arguments:
        raise UsageError("Say where to keep the run with --out DIR.")
    if "eps" in arguments:
        parse_typed_eps(arguments["eps"])
    out, source, asked = arguments.pop("out"), arguments.pop("from", None), arguments.pop("agent", None)
    options = LoadOptions.parse(take(arguments, LoadOptions), "Settings")
    machine = Machine.parse(take(arguments, Machine), "Settings")

    from tqdm import tqdm

    from robustbench_rl.devices import choose_device
    from robustbench_rl.training.parents import agent_for
    from robustbench_rl.training.run import TrainingRun, settings_for
    from robustbench_rl.zoo.loading import load, new_env

    device = choose_device(machine.device)
    parent = load(source, options) if source else None
    agent = agent_for(parent, asked)
    env = parent.env if parent else new_env(options, "bcl", "The command")
    settings = settings_for(agent, env, parent, arguments)
    # Names in place of paths, since a card travels to other machines.
    named: Arguments = {"agent": agent, "env": env.id, "from": parent and parent.name}
    named |= (
        options.model_dump(exclude={"env", "checkpoints"}) | arguments | {"threads": machine.threads, "out": out.name}
    )
    job = TrainingRun(agent, env, settings, parent, out, command_line(["train"], named), device, machine.threads)
    bar = None
    try:
        for row in job():
            interval = 0.5 if sys.stderr.isatty() else 30
            if bar is None:  # only now is it known where a resumed run stands
                bar = tqdm(
                    total=settings.steps, initial=min(row["step"], settings.steps), unit=" steps", mininterval=interval
                )
            bar.set_postfix({"return": row["return"]}, refresh=False)
            bar.update(min(row["step"], settings.steps) - bar.n)
    finally:
        if bar is not None:
            bar.close()
    print(f"Wrote the model and curve.csv to {out}. Next: evaluate --model {out / 'model.toml'}")
