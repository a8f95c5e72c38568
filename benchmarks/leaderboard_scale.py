"""Time and peak memory of `robustbench-rl leaderboard` on made-up episodes: python benchmarks/leaderboard_scale.py"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from robustbench_rl.results.csv_files import write_table

CELLS = [("none", 0), *((attack, eps) for attack in ("pgd", "lookahead", "square") for eps in (10, 20, 25))]
GAMES = 10


def write_episodes(path: Path, models: int, each: int) -> None:
    levels = {"game": range(GAMES), "model": range(models), "cell": range(len(CELLS)), "episode": range(each)}
    rows = pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)
    attack, eps = (np.array(part)[rows["cell"]] for part in zip(*CELLS, strict=True))
    noise = np.random.default_rng(0).normal(0, 5, len(rows))
    columns = {"env": "Game" + rows["game"].astype(str), "model": "model-" + rows["model"].astype(str)}
    columns |= {"episode": rows["episode"], "seed": rows["episode"], "return": (30 - eps + noise).round(2)}
    table = pd.DataFrame(columns).assign(attack=attack, eps=eps, length=100, truncated=False, flips=0)
    write_table(path, table.assign(trace="t" + table.index.astype(str), protocol="p0"))


def main() -> None:
    for models, each in ((10, 100), (10, 1000), (50, 20), (500, 20)):
        # The rows are made elsewhere, since a child's peak memory starts at its parent's.
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as elsewhere:
            elsewhere.submit(write_episodes, source := Path(folder, "rows.csv"), models, each).result()
            command = [sys.executable, "-m", "robustbench_rl", "leaderboard", str(source), "--out", f"{folder}/out"]
            started = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                raise SystemExit("The leaderboard command failed.")
            seconds, rows = time.perf_counter() - started, GAMES * models * len(CELLS) * each
            print(f"{rows:9,} episodes, {each:4} a row: {seconds:5.1f} s, {usage.ru_maxrss / 1e6:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
