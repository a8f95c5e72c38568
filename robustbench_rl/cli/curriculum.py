"""Harden an agent phase by phase, over a rising grid of eps."""

from pathlib import Path

from robustbench_rl.cli.flags import Arguments, Parser, command_line, take
from robustbench_rl.curriculum.recipe import Schedule, bundled_recipes
from robustbench_rl.eps import parse_typed_eps
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.settings import Hardware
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
    parser.add_argument("--dry-run", action="store_true", help="Print the plan and the most steps that it could take.")
    parser.add_record("the curriculum (these override the recipe)", Schedule, defaults=False)
    parser.add_record("loading the parent", LoadOptions)
    parser.add_record("the machine", Hardware)


def run(arguments: Arguments) -> None:
    out, dry_run = arguments.pop("out", None), arguments.pop("dry_run", False)
    if out is None and not dry_run:
        raise UsageError("Say where to keep the curriculum with --out DIR.")
    if "eps" in arguments:
        parse_typed_eps(arguments["eps"])
    recipe, source = arguments.pop("recipe", None), arguments.pop("from", None)
    options = LoadOptions.parse(take(arguments, LoadOptions), "Settings")
    hardware = Hardware.parse(take(arguments, Hardware), "Settings")

    from robustbench_rl.curriculum.plan import make_plan
    from robustbench_rl.curriculum.run import run_curriculum
    from robustbench_rl.devices import choose_device
    from robustbench_rl.workers.choice import open_pool

    device = choose_device(hardware.device, elsewhere=bool(hardware.cluster))
    plan = make_plan(recipe, source, arguments, options)
    print(plan.describe(), flush=True)
    if dry_run:
        return
    # Names in place of paths, since a card travels to other machines.
    named = {"from": plan.parent.name, **options.model_dump(exclude={"checkpoints"}), **arguments, "out": out.name}
    command = command_line(["curriculum", *([Path(recipe).name] if recipe else [])], named)
    with open_pool(device, hardware.workers, hardware.cluster) as pool:
        result = run_curriculum(plan, out, command, device, pool, show_progress=True)
    failed, target = sum(not outcome.met for outcome in result.outcomes), plan.recipe.target
    print(f"{len(result.outcomes)} phases trained, {failed} failed. The best model is {result.best}, saved in {out}.")
    if result.best_eps >= target:
        print(f"It meets the thresholds at eps {target:g} on the selection seeds.")
    else:
        reached = f"it meets them at eps {result.best_eps:g}" if result.best_eps else "no phase met them"
        print(f"The curriculum FAILED to meet the thresholds at eps {target:g}; {reached}.")
    print(f"For a figure to publish: evaluate --model {out / 'model.toml'} --attack bcl --eps {target:g}")
