"""Attacked steps a second: the evaluator beside a plain loop, in the same run and on the same cores.

PGD-30 at eps 10 on Pong, against an untrained dueling Nature network, with the cache off.
Run it on an idle machine: python benchmarks/attack_speed.py [--cores N]
"""

import argparse
import platform
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustbench_rl as rb
from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.devices import choose_device, has_fast_bfloat16
from robustbench_rl.envs.registry import make_env
from robustbench_rl.memory import keep_freed_memory

EPS, PGD_STEPS = 10, 30


class PlainDueling(nn.Module):
    """The network as the BCL checkpoints lay it out."""

    def __init__(self) -> None:
        super().__init__()
        self.cnn = nn.Sequential(
            nn.Conv2d(1, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()
        )
        self.advantage = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4))
        self.value = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, obs: Tensor) -> Tensor:
        features = self.cnn(obs).flatten(1)
        advantage = self.advantage(features)
        q: Tensor = self.value(features) + advantage - advantage.mean(1, keepdim=True)
        return q


def baseline(network: nn.Module, model: rb.Model, steps: int, device: torch.device) -> float:
    """One environment, float32, and a backward pass that also computes the weights' gradients."""
    env, eps = make_env(model.env), EPS / 255
    frame, started = env.reset(0), time.perf_counter()
    for _ in range(steps):
        obs = to_tensor(frame[None], device)
        clean, point = network(obs).argmax(1), obs.clone()
        for _ in range(PGD_STEPS):
            network.zero_grad()
            F.cross_entropy(network(point.requires_grad_()), clean).backward()
            assert point.grad is not None
            point = (point + 0.1 * eps * point.grad.sign()).detach().clamp(obs - eps, obs + eps).clamp(0, 1)
        frame = env.step(int(network(point).argmax())).obs
    seconds = time.perf_counter() - started
    env.close()
    return steps / seconds


def evaluator(model: rb.Model, steps: int, cores: int, device: torch.device) -> float:
    """The whole call is timed: starting workers, the clean episodes and writing the results."""
    started = time.perf_counter()
    rows = rb.evaluate(
        model, attack="pgd", eps=EPS, episodes=20, max_steps=steps, cache=False, skip_certified=False,
        workers=cores, device=str(device), per_episode=True,
    )  # fmt: skip
    return float(rows.loc[rows["attack"] == "pgd", "length"].sum() / (time.perf_counter() - started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=2, help="threads for the baseline, workers for the evaluator")
    parser.add_argument("--steps", type=int, default=250, help="steps of each episode")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    device = choose_device(args.device)
    torch.set_num_threads(args.cores)
    torch.manual_seed(0)
    keep_freed_memory()  # as our commands do; it speeds the baseline up too
    network = PlainDueling()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(network.state_dict(), Path(folder, "nature.pt"))
        model = rb.load_model(Path(folder, "nature.pt"), env="PongNoFrameskip-v4")
    network.to(device)
    baseline(network, model, 2, device)
    evaluator(model, 2, 1, device)
    print(f"{platform.machine()}, {device}, {args.cores} cores, bfloat16: {has_fast_bfloat16(device)}")
    ratios = []
    for _ in range(args.repeats):
        plain, ours = baseline(network, model, 50, device), evaluator(model, args.steps, args.cores, device)
        ratios.append(ours / plain)
        print(f"baseline {plain:6.2f} steps/s   evaluator {ours:7.2f} steps/s   {ratios[-1]:5.1f}x", flush=True)
    print(f"median {statistics.median(ratios):.1f}x (from {min(ratios):.1f} to {max(ratios):.1f})")


if __name__ == "__main__":
    main()
