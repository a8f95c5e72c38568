"""How soon the default DQN command learns an Atari game: python benchmarks/time_to_score.py pong|untuned

Run `pong` on an idle machine. Our runs are ordinary commands in folders of their own, so they resume.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from speed_training import GAME, their_games, their_learner
from studies import Row, run

import robustbench_rl as rb
from robustbench_rl.devices import count_cores, denormals_flushed
from robustbench_rl.processes import keep_freed_memory

GOAL, FRAMES, LOOK_EVERY, EPISODES = 18, 2, 20_000, 5
UNTUNED = ("Boxing", "Breakout", "Seaquest")
# Stable-Baselines3's learner, its games and its settings: those of its RL Zoo for Atari, and ours where it has them.
PEERS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "DQN, our settings": (
        "dqn",
        16,
        {"steps": 300_000, "learning_rate": lambda left: 5e-4 * (0.05 + 0.95 * left), "batch_size": 64, "n_steps": 3}
        | {"train_freq": 1, "gradient_steps": 2, "buffer_size": 100_000, "learning_starts": 3_000}
        | {"target_update_interval": 500, "exploration_fraction": 2 / 15, "exploration_final_eps": 0.02},
    ),
    "DQN, RL Zoo": (
        "dqn",
        1,
        {"steps": 10**7, "learning_rate": 1e-4, "batch_size": 32, "train_freq": 4, "buffer_size": 100_000}
        | {"learning_starts": 100_000, "target_update_interval": 1000, "exploration_final_eps": 0.01},
    ),
    "PPO, our settings": (
        "ppo",
        16,
        {"steps": 3_000_000, "learning_rate": lambda left: 5e-4 * (0.1 + 0.9 * left), "n_steps": 128, "n_epochs": 3}
        | {"batch_size": 256, "ent_coef": 0.01},
    ),
    "PPO, RL Zoo": (
        "ppo",
        8,
        {"steps": 10**7, "learning_rate": lambda left: 2.5e-4 * left, "clip_range": lambda left: 0.1 * left}
        | {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01},
    ),
}


def clean_row(folder: Path) -> Any:
    return rb.evaluate(folder, attack="none", out=folder / "scores", workers=1).iloc[0]


def ours(seed: int, out: Path) -> Row:
    """Its seconds include its periodic evaluations, which the peers' leave out."""
    folder = out / f"pong-{seed}"
    run(f"train --agent dqn --env {GAME} --seed {seed} --eval-every {LOOK_EVERY} --eval-episodes {EPISODES}", folder)
    curve = pd.read_csv(folder / "curve.csv")
    last, first = curve.iloc[-1], next(curve[curve["eval_return"] >= GOAL].itertuples(), None)
    reached = {"seconds to 18": first.seconds, "steps to 18": first.step} if first else {}
    end = {"seconds": last["seconds"], "steps": last["step"], "return": clean_row(folder)["mean"]}
    return {"learner": f"ours, seed {seed}", **reached, **end}


def peer(name: str, most_seconds: float) -> Row:
    """It stops at the goal, or when its time is up. It is scored as often as ours."""
    from stable_baselines3.common.evaluation import evaluate_policy

    agent, games, settings = PEERS[name]
    settings = dict(settings)
    steps, row = settings.pop("steps"), dict[str, Any](learner=name)
    learner = their_learner(agent, "small", their_games(games, FRAMES), seed=0, **settings)
    started, next_look = time.perf_counter(), LOOK_EVERY

    def goes_on(*_: object) -> bool:
        nonlocal started, next_look
        seconds = time.perf_counter() - started
        if learner.num_timesteps < next_look and seconds < most_seconds:
            return True
        score, _spread = evaluate_policy(learner, their_games(EPISODES, FRAMES, terminal_on_life_loss=False), EPISODES)
        row.update({"seconds": round(seconds), "steps": learner.num_timesteps, "return": score})
        started, next_look = time.perf_counter() - seconds, next_look + LOOK_EVERY
        if row["return"] >= GOAL:
            row.update({"seconds to 18": row["seconds"], "steps to 18": row["steps"]})
        return row["return"] < GOAL and seconds < most_seconds

    torch.set_num_threads(count_cores())
    with denormals_flushed():
        learner.learn(steps, goes_on)
    return row


def pong(args: argparse.Namespace) -> Iterator[Row]:
    """Each peer gets twice the time that the slowest of our seeds needed, of those that reached the goal."""
    yield from (rows := [ours(seed, args.out) for seed in range(3)])
    slowest = max((row["seconds to 18"] for row in rows if "seconds to 18" in row), default=rows[0]["seconds"])
    for name in PEERS:
        yield peer(name, 2 * slowest)


def untuned(args: argparse.Namespace) -> Iterator[Row]:
    for game in UNTUNED:
        run(f"train --agent dqn --env {game}NoFrameskip-v4 --threads 1", folder := args.out / game)
        minutes = pd.read_csv(folder / "curve.csv")["seconds"].max() / 60
        yield {"game": game, "minutes": round(minutes), **clean_row(folder)[["mean", "sem", "blind"]].to_dict()}


def main() -> None:
    studies = {study.__name__: study for study in (pong, untuned)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-score"))
    args = parser.parse_args()
    keep_freed_memory()  # as our commands do; it speeds the peers up too
    for row in studies[args.study](args):
        print(row, flush=True)


if __name__ == "__main__":
    main()
