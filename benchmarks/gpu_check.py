"""Everything that only a GPU can show, in one report: make gpu-check

With --device cpu it runs the same steps without a GPU, which tests this script.
"""

import argparse
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

import robustbench_rl as rb
from robustbench_rl.devices import choose_device, describe_machine
from robustbench_rl.results.noise import standard_error

ROOT = Path(__file__).parents[1]
ERRORS = 4  # standard errors by which two devices may differ, since each rounds in its own way
SLACK = 0.25  # and this much of Catch's return, for two training runs


class Setting(NamedTuple):
    device: str
    out: Path
    brief: bool

    def on_both(self, measure: Callable[[str, Path], list[float]], name: str, slack: float = 0) -> tuple[bool, str]:
        """`measure` gives returns on the same seeds."""
        ours, cpu = (
            measure(device, self.out / f"{name}-{side}") for side, device in (("device", self.device), ("cpu", "cpu"))
        )
        gaps = pd.Series(ours) - pd.Series(cpu)
        agree = abs(gaps.mean()) <= ERRORS * standard_error(list(gaps)) + slack
        return (
            agree,
            f"Mean return {pd.Series(ours).mean():.2f} on {self.device}, {pd.Series(cpu).mean():.2f} on the CPU.",
        )


def script(*words: str) -> tuple[bool, str]:
    done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    return done.returncode == 0, done.stdout + done.stderr


def attacked_returns(model: Any, device: str, **settings: Any) -> list[float]:
    rows = rb.evaluate(model, device=device, per_episode=True, workers=1, **settings)
    return list(rows.loc[rows["eps"] > 0, "return"])


def cuda_tests(setting: Setting) -> tuple[bool, str]:
    files = ["tests/test_graphs.py"] if setting.brief else []
    return script("-m", "pytest", "-q", "-m", "cuda", "--tb=short", "-p", "no:cacheprovider", *files)


def evaluation(setting: Setting) -> tuple[bool, str]:
    settings = {"attack": "pgd", "episodes": 2} if setting.brief else {"attack": ["pgd", "standard"], "episodes": 40}
    return setting.on_both(
        lambda device, _: attacked_returns("catch-dqn-bcl", device, eps=35, **settings), "evaluation"
    )


def box_agent(setting: Setting) -> tuple[bool, str]:
    settings = {"episodes": 2, "max_steps": 3} if setting.brief else {"episodes": 20, "max_steps": 200}
    return setting.on_both(
        lambda device, _: attacked_returns("hopper-ppo-bcl", device, attack=["pgd", "mad"], **settings), "box", SLACK
    )


class Remembering(rb.Policy):
    """Balances CartPole by a linear rule, to which an untrained LSTM adds a little."""

    def __init__(self) -> None:
        super().__init__()
        self.rule, self.memory = nn.Linear(4, 1, bias=False), nn.LSTM(4, 2)
        self.rule.weight.data = torch.tensor([[0.1, 0.5, 10.0, 2.0]])

    def initial_state(self) -> Tensor:
        return torch.zeros(2, 2)

    def next_state(self, obs: Tensor, state: Any, action: Any) -> Tensor:
        _, after = self.memory(obs[None], tuple(part[None].contiguous() for part in state.unbind(1)))
        return torch.cat(after).transpose(0, 1)

    def scores(self, obs: Tensor, state: Any) -> Tensor:
        return torch.cat([-self.rule(obs), self.rule(obs)], 1) + 0.1 * self.next_state(obs, state, None)[:, 0]


def recurrent_agent(setting: Setting) -> tuple[bool, str]:
    model = rb.load_model(Remembering, env="CartPole-v1", inputs="raw")
    settings = {"episodes": 2, "max_steps": 3} if setting.brief else {"episodes": 20, "max_steps": 100}
    return setting.on_both(
        lambda device, _: attacked_returns(model, device, attack="pgd", eps=20, **settings), "recurrent", SLACK
    )


def training(setting: Setting) -> tuple[bool, str]:
    """With periodic evaluations, between which no graph may spoil another."""
    steps, episodes = (64, 2) if setting.brief else (15_000, 100)

    def measure(device: str, out: Path) -> list[float]:
        model = rb.train(
            agent="dqn", env="Catch", steps=steps, explore_steps=steps // 3, eval_every=max(steps // 40, 32),
            eval_episodes=2, device=device, out=out,
        )  # fmt: skip
        return attacked_returns(model, "cpu", attack="random", eps=1, episodes=episodes)

    return setting.on_both(measure, "training", SLACK)


def curriculum_phase(setting: Setting) -> tuple[bool, str]:
    recipe = setting.out / "phase.toml"
    brief = "phase_steps = 64\n[score]\nepisodes = 2\n[train]\nguard = false\nguard_episodes = 2\n"
    recipe.write_text('format = 2\nvariant = "bcl-radial"\nk = 1\neps = 5\n' + brief * setting.brief)

    def measure(device: str, out: Path) -> list[float]:
        rb.run_curriculum(
            "catch-dqn", recipe=str(recipe), final_attack=not setting.brief, device=device, workers=1, out=out
        )
        return attacked_returns(out / "phase-01", "cpu", eps=5, episodes=2 if setting.brief else 100)

    return setting.on_both(measure, "curriculum", SLACK)


def benchmark(setting: Setting) -> tuple[bool, str]:
    return script("benchmarks/speed_graphs.py", "--device", setting.device, *["--brief"] * setting.brief)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/gpu-check-%Y%m%d-%H%M%S")))
    parser.add_argument("--brief", action="store_true", help="Too little work to measure anything.")
    args = parser.parse_args()
    setting, machine = Setting(args.device, args.out, args.brief), describe_machine(choose_device(args.device))
    args.out.mkdir(parents=True)
    report, failed = args.out / "report.md", False
    text = f"# {machine['device']}, PyTorch {machine['packages']['torch']}\n"
    for step in (cuda_tests, evaluation, box_agent, recurrent_agent, training, curriculum_phase, benchmark):
        started = time.perf_counter()
        try:
            passed, details = step(setting)
        except Exception:  # the later steps may still work, and a GPU's time is short
            passed, details = False, traceback.format_exc()
        failed |= not passed
        heading = f"{step.__name__}: {'passed' if passed else 'FAILED'} in {time.perf_counter() - started:.0f} s"
        text += f"\n## {heading}\n\n```\n{details.strip()}\n```\n"
        report.write_text(text)
        print(heading, flush=True)
    print(f"Wrote {report}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
