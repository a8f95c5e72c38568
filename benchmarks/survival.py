"""Kills an evaluation at random moments, and checks its rows and its workers: python benchmarks/survival.py

Then plays ten times the episodes, and prints what that costs.
"""

import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

KILLS = 20
LINE = "evaluate --model catch-dqn catch-world-model --attack pgd:steps=5 ri-fgsm --eps 5 20 --no-cache --workers 2"


def start(out: Path, episodes: int) -> psutil.Popen:
    command = [sys.executable, "-m", "robustbench_rl", *LINE.split(), "--episodes", str(episodes), "--out", str(out)]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def finish(out: Path, episodes: int) -> float:
    """Prints the time and the largest process's memory."""
    started, process, peak = time.perf_counter(), start(out, episodes), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max([peak, *(each.memory_info().rss for each in (process, *process.children()))])
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"The evaluation in {out} failed.")
    seconds = time.perf_counter() - started
    print(f"{out.name}, {episodes} episodes a row: {seconds:.0f} s, {peak / 1e9:.2f} GB", flush=True)
    return seconds


def kill(out: Path, episodes: int, after: float) -> None:
    process = start(out, episodes)
    time.sleep(after)
    if process.poll() is not None:
        raise SystemExit("The evaluation ended before it could be killed.")
    workers = process.children()
    process.kill()
    process.wait()
    _, left = psutil.wait_procs(workers, timeout=5)
    if any(worker.status() != psutil.STATUS_ZOMBIE for worker in left):
        raise SystemExit("A worker outlived its parent.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        short, whole, killed = (Path(folder, name) for name in ("short", "whole", "killed"))
        longest_wait = finish(short, 200) * 0.8
        finish(whole, 2000)
        for _ in range(KILLS):
            kill(killed, 2000, random.uniform(0, longest_wait))
        kept = (killed / "episodes.csv").read_text().count("\n") - 1
        finish(killed, 2000)
        if (killed / "episodes.csv").read_bytes() != (whole / "episodes.csv").read_bytes():
            raise SystemExit("The rows differ.")
        print(f"{KILLS} kills kept {kept} episodes, and the rows are identical.")


if __name__ == "__main__":
    main()
