"""What we add to the work itself: python benchmarks/speed_overheads.py

It times a command's start, the robots beside their bare physics, and ten times the episodes. Run it on an idle machine.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from subprocess import DEVNULL

import gymnasium
import mujoco
import torch

import robustbench_rl as rb
from robustbench_rl.envs.registry import describe
from robustbench_rl.evaluation.selection import attack_methods
from robustbench_rl.play.episodes import EpisodeResult
from robustbench_rl.play.jobs import Job

GAMES, STEPS, REPEATS = 64, 200, 3


def seconds_and_gigabytes(*words: str) -> tuple[float, float]:
    """Of one Python process in an empty folder. The memory is that of its largest process."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *words], cwd=folder, stdout=DEVNULL, stderr=DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, words
        return time.perf_counter() - started, usage.ru_maxrss / 1e6


def evaluate(line: str) -> tuple[float, float]:
    return seconds_and_gigabytes("-m", "robustbench_rl", "evaluate", *line.split())


def start() -> None:
    line = "--model catch-dqn --attack pgd --eps 10"
    rounds = [(evaluate(line)[0], seconds_and_gigabytes("-c", "import torch")[0]) for _ in range(REPEATS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"evaluate {line}: {ours:.2f} s, {ours / theirs:.2f} times import torch")


def ten_times() -> None:
    for line in ("hopper-ppo-bcl --attack fgsm --max-steps 200", "catch-dqn --attack pgd --eps 10 --no-cache"):
        small, large = (evaluate(f"--model {line} --episodes {count}") for count in (100, 1000))
        print(f"{line}, 100 to 1000 episodes: time x {large[0] / small[0]:.1f}, memory x {large[1] / small[1]:.2f}")


def bare_rate(model: rb.Model) -> float:
    """Steps a second of mj_step alone, on the agent's own actions."""
    game, seconds, steps = gymnasium.make(model.env.id), 0.0, 0
    encode, robot = describe(model.env).encoding.encode, vars(game.unwrapped)
    for seed in range(8):
        obs, actions = game.reset(seed=seed)[0], []
        for _ in range(STEPS):
            actions.append(model.policy.scores(torch.tensor(encode(obs)).float()[None], None)[0].detach().numpy())
            obs = game.step(actions[-1])[0]
        game.reset(seed=seed)
        started = time.perf_counter()
        for action in actions:
            robot["data"].ctrl[:] = action
            mujoco.mj_step(robot["model"], robot["data"], robot["frame_skip"])
        seconds, steps = seconds + time.perf_counter() - started, steps + len(actions)
    return steps / seconds


def attacked_rate(model: rb.Model) -> float:
    assert model.eps
    job = Job(model, attack_methods(model.env, ["fgsm"])[0], model.eps, range(GAMES), 1000, torch.device("cpu"))
    started = time.perf_counter()
    steps = sum(event.length for event in job() if isinstance(event, EpisodeResult))
    return steps / (time.perf_counter() - started)


def robots() -> None:
    for robot in ("hopper", "walker", "halfcheetah", "ant"):
        model = rb.load_model(f"{robot}-ppo-sa")
        bare, ours = bare_rate(model), attacked_rate(model)
        print(f"{robot} under fgsm, on one core: {ours:.0f} steps a second, {ours / bare:.0%} of bare mj_step")


if __name__ == "__main__":
    start()
    ten_times()
    torch.set_num_threads(1)
    robots()
