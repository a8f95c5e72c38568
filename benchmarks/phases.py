"""Robust phases at their defaults: python benchmarks/phases.py STUDY [--out DIR]

Every run is an ordinary command in a folder of its own, so a study resumes.
"""

import argparse
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from studies import Row, run

import robustbench_rl as rb
from robustbench_rl.specs.catalogue import DEFENCES
from robustbench_rl.specs.command_lines import command_line
from robustbench_rl.specs.defaults import resolve_settings
from robustbench_rl.training.hardening.verdict import Verdict

LOSSES = ("radial", "at")
PONG = ("pong-dqn", "pong-ppo", "pong-iqn", "pong-rnd-ppo")
WORK = ("steps", "batch_size", "train_every", "learning_starts", "envs", "lr", "explore_start", "buffer_size")


def scored(model: Path | str, eps: float, out: Path, workers: int | None) -> Row:
    """Clean, and the lower of PGD and RI-FGSM, each with its standard error."""
    table = rb.evaluate(
        model, attack=["pgd", "ri-fgsm"], eps=eps, out=out / "scores" / Path(model).name, workers=workers
    )
    clean, attacked = table.query("eps == 0").iloc[0], table.query("eps > 0").sort_values("mean").iloc[0]
    return {name: f"{row['mean']:.1f} ± {row['sem']:.1f}" for name, row in (("clean", clean), ("attacked", attacked))}


def phases(parents: list[str], eps: float, args: argparse.Namespace) -> Iterator[Row]:
    for parent in parents:
        yield {"parent": parent, "phase": "none", **scored(parent, eps, args.out, args.cores)}
        for loss in args.losses:
            folder = args.out / f"{parent}-{loss}"
            threads = f" --threads {args.cores}" if args.cores else ""
            run(f"train --from {parent} --robust {loss} --eps {eps}{threads} --no-final-attack", folder)
            verdict = Verdict.read(folder)
            assert verdict
            minutes = pd.read_csv(folder / "curve.csv")["seconds"].max() / 60
            row = {"parent": parent, "phase": loss, "eps": f"{verdict.eps_reached:.3g}", "minutes": f"{minutes:.0f}"}
            yield row | scored(folder, eps, args.out, args.cores)


def pong(args: argparse.Namespace) -> Iterator[Row]:
    return phases(args.parents or list(PONG), 1, args)


def fruitbot(args: argparse.Namespace) -> Iterator[Row]:
    return phases(args.parents or ["fruitbot-ppo"], 5, args)


def cost(args: argparse.Namespace) -> Iterator[Row]:
    """Whole commands, so the guard and the verdict count. It trains the `pong` study's DQN phases anew."""
    threads, taken = f" --threads {args.cores}" if args.cores else "", {}
    parent = rb.load_model("pong-dqn")
    settings = resolve_settings(parent.agent, parent.env, {"robust": "radial", "eps": 1}, parent.history)
    same_work = {key: getattr(settings, key) for key in WORK}
    for phase, flags in (("radial", {"eps": 1}), ("none", same_work), ("at", {"eps": 1})):
        shutil.rmtree(folder := args.out / f"pong-dqn-{phase}", ignore_errors=True)
        line = command_line(
            ["train"], {"from": "pong-dqn", "robust": phase, "final_attack": False} | flags
        ).removeprefix("robustbench-rl")
        started = time.perf_counter()
        run(line + threads, folder)
        taken[phase] = time.perf_counter() - started
    for phase, seconds in taken.items():
        yield {"phase": phase, "seconds": f"{seconds:.0f}", "ratio": f"{seconds / taken['none']:.2f}"}


STUDIES = {study.__name__: study for study in (pong, fruitbot, cost)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", type=Path, default=Path("runs/phases"))
    parser.add_argument("--parents", nargs="+")
    parser.add_argument("--losses", nargs="+", choices=DEFENCES, default=LOSSES)
    parser.add_argument("--cores", type=int, help="Default: as each command chooses.")
    args = parser.parse_args()
    print(pd.DataFrame(STUDIES[args.study](args)).fillna("").to_string(index=False))


if __name__ == "__main__":
    main()
