"""The comparisons in the docs, each over three seeds: python benchmarks/studies.py STUDY [--out DIR]

Every run is an ordinary command in a folder of its own, so a study resumes, and its models can be used.
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from sys import stderr
from typing import Any

import pandas as pd
from torch import Tensor

import robustbench_rl as rb
from robustbench_rl.agents.muzero import TreeSearch, unrolled_values
from robustbench_rl.cli.main import main as command
from robustbench_rl.specs.curriculum import VARIANTS

Row = dict[str, Any]


def run(line: str, folder: Path) -> None:
    with redirect_stdout(stderr):
        if code := command([*line.split(), "--out", str(folder)]):
            raise SystemExit(code)


def returns(model: Path | rb.Model, grid: list[float], episodes: int, **options: Any) -> Row:
    """Clean, and under PGD at each eps."""
    attack = "pgd" if grid else "none"
    table = rb.evaluate(model, attack=attack, eps=grid or 0, episodes=episodes, workers=1, **options)
    return {f"PGD {eps:g}" if eps else "clean": mean for eps, mean in zip(table["eps"], table["mean"], strict=True)}


def variants(out: Path, seed: int) -> Iterator[Row]:
    for variant in VARIANTS:
        folder = out / f"{variant}-{seed}"
        if variant.startswith("bcl-radial-") and not folder.exists():  # its first stage has just been trained
            shutil.copytree(out / f"bcl-radial-{seed}", folder, ignore=shutil.ignore_patterns("curriculum.json"))
            (folder / "model.toml").unlink()
        run(f"curriculum --from catch-dqn --variant {variant} --eps 25 --seed {seed} --workers 1", folder)
        runs = pd.read_csv(folder / "runs.csv")
        yield {"": variant, **returns(folder, [25], 100), "phases": runs["phase"].nunique(), "runs": len(runs)}


class ValueSurrogate(TreeSearch):
    def scores(self, obs: Tensor, state: Tensor | None) -> Tensor:
        return unrolled_values(self.module, self.module.represent(obs), depth=1)


def builtin_network(out: Path, seed: int) -> Iterator[Row]:
    """Run it from the repository's folder, where the cards look for the network's file."""
    parent, hardened = out / f"own-{seed}", out / f"own-radial-{seed}"
    run(f"train --from benchmarks/builtin_network.py:Padded --agent dqn --env Catch --seed {seed}", parent)
    run(f"curriculum --from {parent} --variant bcl-radial --eps 20 --seed {seed} --workers 1", hardened)
    for name, folder in (("parent", parent), ("bcl-radial", hardened)):
        rates = rb.certify(folder, figure="certification-rate", eps=20, episodes=100, workers=1)["certified_rate"]
        yield {"": name, **returns(folder, [20], 100), "certified": rates.max()}


def muzero(out: Path, seed: int) -> Iterator[Row]:
    run(f"train --agent muzero --env Catch --seed {seed}", folder := out / f"catch-muzero-{seed}")
    for search in ("mcts", "naive", "direct"):
        yield {"": search, **returns(folder, [3, 10, 25], 100, search=search)}
    model = rb.load_model(folder)
    assert isinstance(model.policy, TreeSearch)
    through_values = replace(model, policy=ValueSurrogate(model.policy.module, model.policy.simulations))
    yield {"": "mcts, attacked through values", **returns(through_values, [3, 10, 25], 100)}


def curiosity(out: Path, seed: int) -> Iterator[Row]:
    for agent in ("ppo", "rnd-ppo"):
        run(f"train --agent {agent} --env PushBlock --seed {seed}", folder := out / f"pushblock-{agent}-{seed}")
        yield {"": agent, **returns(folder, [], 200)}


def shaping(out: Path, seed: int) -> Iterator[Row]:
    for weight in (1, 0):
        folder = out / f"pushblock-world-model-{'shaped' if weight else 'unshaped'}-{seed}"
        run(f"train --agent world-model --env PushBlock --shaping {weight} --seed {seed}", folder)
        yield {"": f"--shaping {weight}", **returns(folder, [], 200)}


STUDIES = {study.__name__: study for study in (variants, builtin_network, muzero, curiosity, shaping)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    rows = pd.DataFrame(row for seed in args.seeds for row in STUDIES[args.study](args.out, seed))
    print(f"Seeds {args.seeds}")
    print(rows.groupby("", sort=False).agg(lambda values: ", ".join(f"{v:.2f}" for v in values)).to_string())


if __name__ == "__main__":
    main()
