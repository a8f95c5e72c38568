"""Our speed beside the peers', in one run and on the same cores: make benchmark

Run it on an idle machine. Attacks are at eps 10.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from itertools import product

import plain
import speed_attacks as attacks
import speed_training as training
from timing import Machine, Timing, measure

from robustbench_rl.devices import choose_device, count_cores, has_fast_bfloat16

IMPALA = "fruitbot-ppo-bcl-v"


def show(title: str, ours: Timing, others: dict[str, Timing]) -> None:
    """Each ratio is of the medians. Its range holds our slowest repeat against their fastest, and the reverse."""
    print(title)
    for name, timing in {"ours": ours, **others}.items():
        rate = statistics.median(timing.rates)
        line = f"  {name:22}{rate:9.1f} a second  {timing.gigabytes:4.2f} GB"
        line += "" if math.isnan(timing.flip_rate) else f"  flip rate {timing.flip_rate:.2f}"
        if timing is not ours:
            low, high = min(ours.rates) / max(timing.rates), max(ours.rates) / min(timing.rates)
            line += f"  ours is {statistics.median(ours.rates) / rate:.2f}x ({low:.2f} to {high:.2f})"
        print(line, flush=True)


def pgd(machine: Machine) -> None:
    peak = statistics.median(measure(attacks.matrix_multiply, machine, apart=True).rates)
    for name, batch in (("nature", 1), (IMPALA, 64)):
        ours = measure(partial(attacks.our_pgd, name), machine, apart=True)
        others = {
            f"plain, batch {batch}": measure(partial(attacks.plain_pgd, name, batch), machine),
            "foolbox": measure(partial(attacks.foolbox_pgd, name), machine),
        }
        show(f"PGD-30 on {name}, frames", ours, others)
        share = statistics.median(ours.rates) * attacks.pgd_operations(name) / peak
        print(f"  ours reaches {share:.0%} of the matrix-multiply peak, {peak / 1e9:.0f} GFLOP/s")


def evaluations(machine: Machine) -> None:
    def run(name: str, attack: str, baselines: dict[str, tuple[plain.Perturb, int]], **settings: object) -> None:
        """Each baseline plays its own number of steps."""
        ours = measure(partial(attacks.our_evaluation, name, attack, settings), machine)
        others = {
            key: measure(partial(attacks.plain_evaluation, name, *way), machine) for key, way in baselines.items()
        }
        show(f"Evaluating {name} under {attack} with {settings or 'defaults'}, steps", ours, others)

    run("nature", "pgd", {"plain": (plain.pgd, 30)}, cache=False, skip_certified=False, max_steps=250)
    if machine.device.type == "cuda":
        run("nature", "pgd", {"plain": (plain.pgd, 30)}, cache=False, skip_certified=False, max_steps=250, episodes=256)
    run("pong-dqn", "pgd", {"plain": (plain.pgd, 100)})
    run("jumper-ppo", "pgd", {"plain": (plain.pgd, 15)})
    early = partial(plain.ri_fgsm_multi, together=1)
    run("pong-dqn", "ri-fgsm-multi", {"plain": (plain.ri_fgsm_multi, 20), "plain, stopping early": (early, 760)})


def bounds(machine: Machine) -> None:
    for name in ("nature", IMPALA):
        ours, theirs = (measure(partial(attacks.bounds, name, way), machine) for way in ("interval", "lirpa-ibp"))
        show(f"Interval bounds on {name}, frames", ours, {"auto_LiRPA": theirs})


def learners(machine: Machine) -> None:
    for agent, network in product(("dqn", "ppo"), training.FRAMES):
        ours, theirs = (
            measure(partial(way, agent, network), machine) for way in (training.ours, training.stable_baselines)
        )
        show(f"Training {agent} with the {network} network, steps", ours, {"Stable-Baselines3": theirs})


PARTS: dict[str, Callable[[Machine], None]] = {part.__name__: part for part in (pgd, evaluations, bounds, learners)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cores", type=int, default=count_cores())
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    machine = Machine(args.cores, choose_device(args.device), args.repeats)
    print(f"{machine.device}, {machine.cores} cores, bfloat16: {has_fast_bfloat16(machine.device)}")
    for part in args.parts:
        PARTS[part](machine)


if __name__ == "__main__":
    main()
