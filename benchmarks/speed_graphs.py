"""One PGD attack with and without its CUDA graph, in both precisions: python benchmarks/speed_graphs.py"""

import time
from itertools import product

import plain
import speed_attacks as attacks
import torch
from speed import IMPALA
from timing import Machine

import robustbench_rl as rb
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.registry import ATTACKS
from robustbench_rl.devices import choose_device, repeatable
from robustbench_rl.envs.registry import describe


def milliseconds(runner: Runner, obs: torch.Tensor, repeats: int) -> float:
    scores, eps = runner.scores(obs, None), obs.new_full((len(obs), 1, 1, 1), plain.EPS / 255)
    victim = rb.Victim(scores, torch.ones_like(scores).bool(), runner, None)

    def attack(times: int) -> None:
        seen = [ATTACKS["pgd"].perturb(victim, obs, eps, rb.Draws.keyed([], obs.device)) for _ in range(times)]
        float(seen[-1].sum())  # waits for the GPU

    attack(1)
    started = time.perf_counter()
    attack(repeats)
    return 1000 * (time.perf_counter() - started) / repeats


def main() -> None:
    device = choose_device("cuda")
    for name, dtype, graph in product(("nature", IMPALA), (torch.bfloat16, torch.float32), (True, False)):
        model, _, frames = attacks._setting(name, Machine(1, device, 1))
        with repeatable():
            runner = Runner(
                name, model.policy, frames.shape[1:], describe(model.env).action_space, device, dtype, graph
            )
            taken = milliseconds(runner, frames[: attacks.FRAMES], repeats=3 if graph else 1)
        print(f"{name}, {dtype}, {'graph' if graph else 'no graph'}: {taken:.1f} ms")


if __name__ == "__main__":
    main()
