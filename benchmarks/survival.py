"""Kills an evaluation at random moments, and checks its rows and its workers: python benchmarks/survival.py

It prints what ten times the episodes cost. The rows must also be those of one worker with the cache.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

KILLS = 20
LINE = "evaluate --model catch-dqn catch-world-model --attack pgd:steps=5 ri-fgsm --eps 5 20"


def start(out: Path, flags: str) -> psutil.Popen:
    command = [sys.executable, "-m", "robustbench_rl", *LINE.split(), *flags.split(), "--out", str(out)]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def finish(out: Path, flags: str) -> float:
    """Prints the time and the largest process's memory."""
    started, process, peak = time.perf_counter(), start(out, flags), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max([peak, *(each.memory_info().rss for each in (process, *process.children()))])
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"The evaluation in {out} failed.")
    seconds = time.perf_counter() - started
    print(f"{out.name}, {flags}: {seconds:.0f} s, {peak / 1e9:.2f} GB", flush=True)
    return seconds


def kill(out: Path, flags: str, after: float) -> None:
    process = start(out, flags)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    precision = f"--precision {parser.parse_args().precision}"
    spread = f"{precision} --no-cache --workers 2"
    with tempfile.TemporaryDirectory() as folder:
        short, whole, alone, killed = (Path(folder, name) for name in ("short", "whole", "alone", "killed"))
        longest_wait = finish(short, f"{spread} --episodes 200") * 0.8
        finish(whole, f"{spread} --episodes 2000")
        finish(alone, f"{precision} --workers 1 --episodes 2000")
        for _ in range(KILLS):
            kill(killed, f"{spread} --episodes 2000", random.uniform(0, longest_wait))
        kept = (killed / "episodes.csv").read_text().count("\n") - 1
        finish(killed, f"{spread} --episodes 2000")
        if len({(each / "episodes.csv").read_bytes() for each in (whole, alone, killed)}) > 1:
            raise SystemExit("The rows differ.")
        print(f"{KILLS} kills kept {kept} episodes, and the rows are identical.")


if __name__ == "__main__":
    main()
