"""One short robust phase of each kind from a published FruitBot agent: python benchmarks/fruitbot_phases.py

Prints the flip rate and the certification rate before and after, over the first 40 steps of 16 unseen levels.
"""

from pathlib import Path
from typing import Any

from studies import run

import robustbench_rl as rb

SHORT = "--steps 3072 --envs 16 --rollout-steps 32 --batch-size 64 --epochs 1 --lr 2e-4 --threads 1"
PLAY: dict[str, Any] = {"episodes": 16, "max_steps": 40, "workers": 1}


def main() -> None:
    at, radial = Path("runs/fruitbot-at"), Path("runs/fruitbot-radial")
    run(f"train --from fruitbot-ppo --robust at --inner-loss action --eps-start 1 --eps 1 {SHORT}", at)
    table = rb.evaluate(["fruitbot-ppo", at], attack="pgd:steps=5:step-size=0.4", eps=1, **PLAY)
    print(table[["model", "attack", "eps", "mean", "sem", "flip_rate"]].to_string())
    run(f"train --from fruitbot-ppo-radial --robust radial --eps-start 5 --eps 10 {SHORT}", radial)
    table = rb.certify(["fruitbot-ppo-radial", radial], figure="certification-rate", eps=10, **PLAY)
    print(table[["model", "attack", "eps", "mean", "sem", "certified_rate"]].to_string())


if __name__ == "__main__":
    main()
