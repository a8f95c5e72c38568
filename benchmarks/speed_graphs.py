"""One PGD attack with and without its CUDA graph, in both precisions: python benchmarks/speed_graphs.py"""

import argparse
import time
from itertools import product

import plain
import torch

import robustbench_rl as rb
from robustbench_rl.agents.policy import ModulePolicy
from robustbench_rl.agents.runner import Runner
from robustbench_rl.devices import choose_device, repeatable
from robustbench_rl.networks.architecture import NATURE_CONVS, Architecture
from robustbench_rl.networks.network import Network, he_initialise
from robustbench_rl.spaces.discrete import Discrete
from robustbench_rl.specs.catalogue import ATTACKS

# A search of fixed length takes as long with any weights and frames, so this needs no game and no download.
NETWORKS = {
    "nature": Architecture(obs_shape=(1, 84, 84), actions=4, head="dueling", convs=NATURE_CONVS, hidden=(512,)),
    "impala": Architecture(obs_shape=(3, 64, 64), actions=15, head="actor-critic", impala=(16, 32, 32), hidden=(256,)),
}
BRIEF = {"tiny": Architecture(obs_shape=(1, 24, 24), actions=3, head="dueling", convs=((4, 4, 2),), hidden=(8,))}
FRAMES = 64


def milliseconds(runner: Runner, obs: torch.Tensor, repeats: int) -> float:
    scores, eps = runner.scores(obs, None), obs.new_full((len(obs), 1, 1, 1), plain.EPS / 255)
    victim = rb.Victim(scores, torch.ones_like(scores).bool(), runner, None)

    def attack(times: int) -> None:
        seen = [ATTACKS["pgd"].make().perturb(victim, obs, eps, rb.Draws.keyed([], obs.device)) for _ in range(times)]
        float(seen[-1].sum())  # waits for the GPU

    attack(1)
    started = time.perf_counter()
    attack(repeats)
    return 1000 * (time.perf_counter() - started) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--brief", action="store_true", help="Only a tiny network.")
    args = parser.parse_args()
    device, networks = choose_device(args.device), BRIEF if args.brief else NETWORKS
    for (name, shape), dtype, graph in product(networks.items(), (torch.bfloat16, torch.float32), (True, False)):
        he_initialise(network := Network(shape))
        with repeatable():
            runner = Runner(name, ModulePolicy(network), shape.obs_shape, Discrete(shape.actions), device, dtype, graph)
            taken = milliseconds(runner, torch.rand(FRAMES, *shape.obs_shape, device=device), repeats=3 if graph else 1)
        print(f"{name}, {dtype}, {'graph' if graph else 'no graph'}: {taken:.1f} ms")


if __name__ == "__main__":
    main()
