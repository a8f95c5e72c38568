"""Our speed beside the peers', in one run and on the same cores: make benchmark

Run it on an idle machine. Attacks under linf are at eps 10.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import plain
import speed_attacks as attacks
import speed_training as training
from timing import Contestant, Machine, Timing, measure

from robustbench_rl.devices import choose_device, count_cores, has_fast_bfloat16

IMPALA = "fruitbot-ppo-bcl-v"


def show(title: str, timings: dict[str, list[Timing]]) -> None:
    """A ratio is the median of those of each round, with their range."""
    print(title)
    for name, rounds in timings.items():
        _, flip_rate, gigabytes = rounds[-1]
        line = f"  {name:22}{median_rate(rounds):9.1f} a second  {gigabytes:4.2f} GB"
        line += "" if math.isnan(flip_rate) else f"  flip rate {flip_rate:.2f}"
        if name != "ours":
            ratios = [ours.rate / theirs.rate for ours, theirs in zip(timings["ours"], rounds, strict=True)]
            line += f"  ours is {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line, flush=True)


def median_rate(rounds: list[Timing]) -> float:
    return statistics.median(each.rate for each in rounds)


def pgd(machine: Machine) -> None:
    for name, batch in (("nature", 1), (IMPALA, 64)):
        contestants = {
            "ours": Contestant(partial(attacks.our_pgd, name, "linf"), apart=True),
            f"plain, batch {batch}": Contestant(partial(attacks.plain_pgd, name, batch)),
            "foolbox": Contestant(partial(attacks.foolbox_pgd, name, "linf")),
            "peak": Contestant(attacks.matrix_multiply, apart=True),
        }
        timings = measure(contestants, machine)
        peak = median_rate(timings.pop("peak"))
        show(f"PGD-30 on {name}, frames", timings)
        share = median_rate(timings["ours"]) * attacks.pgd_operations(name) / peak
        print(f"  ours reaches {share:.0%} of the matrix-multiply peak, {peak / 1e9:.0f} GFLOP/s")


def l2(machine: Machine) -> None:
    contestants = {
        "ours": Contestant(partial(attacks.our_pgd, "nature", "l2"), apart=True),
        "foolbox": Contestant(partial(attacks.foolbox_pgd, "nature", "l2")),
    }
    show(f"PGD-30 under l2 at eps {attacks.EPS['l2']} on nature, frames", measure(contestants, machine))


def evaluations(machine: Machine) -> None:
    machine = replace(machine, repeats=math.ceil(machine.repeats / 3))  # these rounds are long

    def run(name: str, attack: str, baselines: dict[str, tuple[plain.Perturb, int]], **settings: object) -> None:
        """Each baseline plays its own number of steps."""
        ours = Contestant(partial(attacks.our_evaluation, name, attack, settings))
        others = {key: Contestant(partial(attacks.plain_evaluation, name, *way)) for key, way in baselines.items()}
        title = f"Evaluating {name} under {attack} with {settings or 'defaults'}, steps"
        show(title, measure({"ours": ours, **others}, machine))

    run("nature", "pgd", {"plain": (plain.pgd, 30)}, cache=False, skip_certified=False, max_steps=250)
    if machine.device.type == "cuda":
        run("nature", "pgd", {"plain": (plain.pgd, 30)}, cache=False, skip_certified=False, max_steps=250, episodes=256)
    run("pong-dqn", "pgd", {"plain": (plain.pgd, 100)})
    run("jumper-ppo", "pgd", {"plain": (plain.pgd, 15)})
    early = partial(plain.ri_fgsm_multi, together=1)
    run("pong-dqn", "ri-fgsm-multi", {"plain": (plain.ri_fgsm_multi, 20), "plain, stopping early": (early, 760)})


def bounds(machine: Machine) -> None:
    backends = {"ours": "interval", "auto_LiRPA": "lirpa-ibp"}
    for name in ("nature", IMPALA):
        contestants = {key: Contestant(partial(attacks.bounds, name, backend)) for key, backend in backends.items()}
        show(f"Interval bounds on {name}, frames", measure(contestants, machine))


def learners(machine: Machine) -> None:
    ways = {"ours": training.ours, "Stable-Baselines3": training.stable_baselines}
    for agent, network in product(("dqn", "ppo"), training.FRAMES):
        contestants = {key: Contestant(partial(way, agent, network)) for key, way in ways.items()}
        show(f"Training {agent} with the {network} network, steps", measure(contestants, machine))


PARTS: dict[str, Callable[[Machine], None]] = {part.__name__: part for part in (pgd, l2, evaluations, bounds, learners)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cores", type=int, default=count_cores())
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=9, help="Whole evaluations get a third as many.")
    args = parser.parse_args()
    machine = Machine(args.cores, choose_device(args.device), args.repeats)
    print(f"{machine.device}, {machine.cores} cores, bfloat16: {has_fast_bfloat16(machine.device)}")
    for part in args.parts:
        PARTS[part](machine)


if __name__ == "__main__":
    main()
