"""The candidates for the `standard` suite, on seeds that no published row uses: python benchmarks/choose_standard.py

Prints each attack's mean return, its standard error, and the CPU seconds that it took.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
import torch
from return_attacks import Critic, director
from torch import Tensor, nn

import robustbench_rl as rb

FIRST_SEED = 50_000
ON_FRUITBOT = ["pgd", "minq", "square", "effect", "lookahead", "critic"]
ATTACKS = [*ON_FRUITBOT, "apgd-ce", "apgd-margin", "apgd-t", "minbest", "director"]
CASES = {  # eps, episodes and attacks
    "catch-dqn-bcl": (35, 100, ATTACKS),
    "catch-ppo-bcl": (35, 100, ATTACKS),
    "masked": (25, 100, [name for name in ATTACKS if name not in ("critic", "director")]),
    "fruitbot-ppo-bcl-v": (20, 8, ON_FRUITBOT),
}


class Masked(nn.Module):
    """catch-dqn, with a gradient that is zero everywhere."""

    def __init__(self) -> None:
        super().__init__()
        self.policy = rb.load_model("catch-dqn").policy

    def forward(self, obs: Tensor) -> Tensor:
        return self.policy.scores(obs.detach() + 0 * obs, None)


def returns(model: rb.Model, attack: str, eps: float, episodes: int, out: Path) -> list[float]:
    seeds = range(FIRST_SEED, FIRST_SEED + episodes)
    if attack == "director":
        return director(model, eps, seeds, out / f"director-{model.name}")
    rows = rb.evaluate(
        model, attack=Critic(model, seeds.stop) if attack == "critic" else attack, eps=eps, episodes=episodes,
        seed=FIRST_SEED, start_level=FIRST_SEED, precision="fp32", workers=1, per_episode=True,
        out=out / model.name,
    )  # fmt: skip
    return list(rows.loc[rows["attack"].str.lower().str.removeprefix("own-") == attack, "return"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--out", type=Path, default=Path("runs/choose-standard"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.cases:
        model = rb.load_model(Masked(), name=name, env="Catch") if name == "masked" else rb.load_model(name)
        eps, episodes, attacks = CASES[name]
        for attack in attacks:
            started = time.process_time()
            found = pd.Series(returns(model, attack, eps, episodes, args.out))
            seconds = time.process_time() - started
            print(f"{name:20} {attack:12} {found.mean():6.2f} ± {found.sem():4.2f} {seconds:5.0f} s", flush=True)


if __name__ == "__main__":
    main()
