"""What users bring and what they do with it, beside a plain batched loop: python benchmarks/speed_users.py

Run it on an idle machine. It writes speed_users.csv, from which results/quote.py takes the tables of the docs.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import batched_loop
import pandas as pd
import torch
import users_agents

import robustbench_rl as rb
from robustbench_rl.devices import count_cores
from robustbench_rl.processes import keep_freed_memory
from robustbench_rl.specs.command_lines import flag

HERE = Path(__file__).parent
TASKS, SIZES, WAYS = ("clean", "pgd", "standard", "certify", "phase"), {"small": 1, "large": 10}, ("python", "command")
_SHORT_SECONDS = 0.5  # a call that is quicker is timed three times, and its best counts


class User(NamedTuple):
    """An agent that a user brings, and the size of a small run."""

    source: str
    env: str | None = None
    eps: float | None = 10  # or else its card's
    episodes: int = 20
    max_steps: int = 200
    phase_steps: int = 0  # without them, it has no phase
    is_plain_network: bool = True  # whether bounds and foolbox can take it

    def does(self, task: str) -> bool:
        """With box actions `standard` trains for minutes at any size, and docs/continuous-control.md times it."""
        needs = {"certify": self.is_plain_network, "phase": self.phase_steps, "standard": self.eps}
        return bool(needs.get(task, True))


def users(folder: Path) -> dict[str, User]:
    own = f"{HERE / 'users_agents.py'}:"
    return {
        "small MLP": User(own + "small_mlp", "Acrobot-v1", phase_steps=2000),
        "wide MLP": User(own + "wide_mlp", "MountainCar-v0", phase_steps=1000),
        "own game": User(own + "small_mlp", f"{HERE / 'users_game.py'}:Follow"),
        "LSTM": User(f"{HERE / 'users_lstm.py'}:Recurrent", "Acrobot-v1", max_steps=100, is_plain_network=False),
        "CNN": User(own + "cnn", "PongNoFrameskip-v4", episodes=2, max_steps=30, phase_steps=200),
        "SB3 zip": User(_stable_baselines_zip(folder), "Acrobot-v1"),
        "robot": User("halfcheetah-ppo-sa", eps=None),
        "MuZero": User("cartpole-muzero", episodes=10, max_steps=30, is_plain_network=False),
        "World Model": User("pushblock-world-model", episodes=10, max_steps=30, is_plain_network=False),
    }


def _stable_baselines_zip(folder: Path) -> str:
    from stable_baselines3 import DQN

    rng = users_agents.seeded("zip")
    shape = {"net_arch": [rng.randint(32, 128), rng.randint(32, 128)]}
    DQN("MlpPolicy", "Acrobot-v1", policy_kwargs=shape, buffer_size=1, seed=0).save(folder / "dqn.zip")
    return str(folder / "dqn.zip")


def our_arguments(user: User, task: str, times: int) -> tuple[str, dict[str, Any]]:
    """The command and its flags. A phase leaves out the guard and the last attack, which the plain loop lacks."""
    if task == "phase":
        how = {"agent": "dqn", "robust": "at", "eps": 10, "guard": False, "final_attack": False, "guard_episodes": 2}
        return "train", how | batched_loop.PHASE | {"steps": times * user.phase_steps}
    steps = max(user.max_steps // 10, 4) if task == "standard" else user.max_steps
    size = {"episodes": times * user.episodes, "max_steps": steps} | ({"eps": user.eps} if user.eps else {})
    if task == "certify":
        return "certify", size | {"figure": "certification-rate"}
    return "evaluate", size | {"attack": "none" if task == "clean" else task}


def contestants(user: User, task: str, times: int, way: str, out: Path) -> dict[str, Callable[[], object]]:
    command, flags = our_arguments(user, task, times)
    size = flags["steps" if task == "phase" else "episodes"]
    peers = {} if task == "standard" else {"plain": task}
    if task == "pgd" and user.env and user.is_plain_network and way == "python":
        peers["foolbox"] = "foolbox"
    if way == "python":
        model, agent = rb.load_model(user.source, env=user.env), batched_loop.agent_from(user.source, user.env)
        ours = partial(rb.train, parent=model, out=out) if task == "phase" else partial(getattr(rb, command), model)
        theirs = {name: partial(batched_loop.run, agent, work, size, user.max_steps) for name, work in peers.items()}
        return {"ours": partial(ours, **flags), **theirs}
    flags |= {"from" if task == "phase" else "model": user.source, "env": user.env, "out": out}
    scripts = {"ours": ["-m", "robustbench_rl", command, *_as_words(flags)]}
    for name, work in peers.items():
        scripts[name] = [str(HERE / "batched_loop.py"), json.dumps([user.source, user.env, work, size, user.max_steps])]
    run = partial(subprocess.run, check=True, capture_output=True)
    return {name: partial(run, [sys.executable, *words]) for name, words in scripts.items()}


def _as_words(flags: dict[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        if value is not None:
            yield from [flag(f"no_{name}")] if value is False else [flag(name), str(value)]


def seconds_of(work: Callable[[], object], out: Path) -> float:
    times: list[float] = []
    while not times or (len(times) < 3 and times[0] < _SHORT_SECONDS):
        shutil.rmtree(out, ignore_errors=True)
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return round(min(times), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--seed", default="0", help="Of the networks' shapes.")
    parser.add_argument("--out", type=Path, default=HERE / "speed_users.csv")
    args, rows = parser.parse_args(), []
    os.environ["SHAPES_SEED"] = args.seed
    warnings.simplefilter("ignore")
    logging.disable()  # untrained agents earn many warnings
    keep_freed_memory()  # as our commands do; it speeds the plain loop up too
    torch.set_num_threads(count_cores())
    print(f"{count_cores()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        brought, out = users(Path(scratch)), Path(scratch) / "out"
        for name, task, size, way in product(args.agents or brought, args.tasks, args.sizes, args.ways):
            user = brought[name]
            if not user.does(task):
                continue
            works = contestants(user, task, SIZES[size], way, out)
            seconds = {who: seconds_of(work, out) for who, work in works.items()}
            rows.append({"agent": name, "task": task, "size": size, "way": way, **seconds})
            ratios = {who: round(theirs / seconds["ours"], 2) for who, theirs in seconds.items() if who != "ours"}
            print(f"{name:12} {task:9}{size:6}{way:8}{seconds['ours']:7.2f} s, times as fast as {ratios}", flush=True)
            pd.DataFrame(rows).to_csv(args.out, index=False)


if __name__ == "__main__":
    main()
