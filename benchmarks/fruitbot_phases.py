"""One short robust phase of each kind from a published FruitBot agent: python benchmarks/fruitbot_phases.py

Prints the flip rate and the certification rate before and after, over the first 40 steps of 64 unseen levels.
"""

from pathlib import Path
from typing import Any

import pandas as pd
from studies import run

import robustbench_rl as rb

AT = (
    "--from fruitbot-ppo --robust at --inner-loss action --eps-start 1 --eps 1 --kappa 0.2 --entropy-weight 0 "
    "--steps 8192 --rollout-steps 64 --batch-size 32 --epochs 3 --lr 3e-4"
)
RADIAL = (
    "--from fruitbot-ppo-radial --robust radial --eps-start 5 --eps 10 "
    "--steps 3072 --rollout-steps 32 --batch-size 64 --epochs 1 --lr 2e-4"
)
PLAY: dict[str, Any] = {"episodes": 64, "max_steps": 40, "workers": 1, "per_episode": True}


def show(rows: pd.DataFrame, column: str) -> None:
    rows = rows[rows["eps"] > 0].assign(share=lambda t: (t[column] / t["length"]).astype(float))
    print(f"Share of steps: {column}\n{rows.groupby('model')['share'].agg(['mean', 'sem']).round(3)}", flush=True)


def main() -> None:
    at, radial = Path("runs/fruitbot-at"), Path("runs/fruitbot-radial")
    run(f"train {AT} --envs 16 --threads 1", at)
    show(rb.evaluate(["fruitbot-ppo", at], attack="pgd:steps=5:step-size=0.4", eps=1, **PLAY), "flips")
    run(f"train {RADIAL} --envs 16 --threads 1", radial)
    show(rb.certify(["fruitbot-ppo-radial", radial], figure="certification-rate", eps=10, **PLAY), "certified")


if __name__ == "__main__":
    main()
