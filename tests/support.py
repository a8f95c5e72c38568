"""Small pieces that several test files share."""

import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import pandas as pd
import psutil
import torch
from torch import nn

import robustbench_rl as rb
from robustbench_rl.agents.draws import Draws
from robustbench_rl.agents.policy import as_policy
from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.registry import resolve_attacks
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.bounds.interval import Interval
from robustbench_rl.results.csv_files import read_episodes
from robustbench_rl.results.schema import EPISODE_COLUMNS
from robustbench_rl.spaces.discrete import Discrete
from robustbench_rl.specs.defaults import resolve_settings
from robustbench_rl.threats.linf import Linf

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[1]

# The published files, by zoo name.
PUBLISHED = {
    f"{game.lower()}-ppo{suffix}": pattern.format(game)
    for game in ("FruitBot", "Jumper")
    for suffix, pattern in {
        "": "{}_ppo",
        "-radial": "{}_radial_ppo",
        "-at": "AT_PPO_{}",
        "-bcl-v": "BCL_MOS_V_AT_PPO_{}",
        "-bcl-r": "BCL_MOS_R_AT_PPO_{}",
    }.items()
}


def runner_for(module, obs, dtype=torch.float32):
    policy = as_policy(module, "test")
    state = None if policy.stateless else policy.initial_state()[None]
    actions = Discrete(policy.scores(torch.zeros(1, *obs.shape[1:]), state).shape[1])
    return Runner("test", policy, obs.shape[1:], actions, obs.device, dtype)


def box(obs, radius):
    return Interval.enclosing(Linf().ball(obs, radius))


def perturb(attack, runner, obs, eps, possible=None):
    """What the named attack returns, unclipped. `eps` is in 1/255."""
    scores = runner.scores(obs, None)
    victim = Victim(scores, torch.ones_like(scores).bool() if possible is None else possible, runner, None)
    sizes = torch.full((len(obs), *[1] * (obs.ndim - 1)), eps / 255, device=obs.device)
    rng = Draws.keyed([(row,) for row in range(len(obs))], obs.device)
    return resolve_attacks([attack])[0].attack.perturb(victim, obs.clone(), sizes, rng)


def flip_rate(runner, obs, seen):
    return (runner.scores(seen, None).argmax(1) != runner.scores(obs, None).argmax(1)).float().mean().item()


def plain_pgd(module, obs, eps, steps=30):
    """PGD as papers write it, sharing no code with ours."""
    action, point, eps = module(obs).argmax(1), obs.clone(), eps / 255
    for _ in range(steps):
        loss = nn.functional.cross_entropy(module(point.requires_grad_()), action, reduction="sum")
        point = point.detach() + 0.1 * eps * torch.autograd.grad(loss, point)[0].sign()
        point = point.clamp(obs - eps, obs + eps).clamp(0, 1)
    return point


def frames_of(model, count, every=1):
    """Observations that the model meets when it plays."""
    from robustbench_rl.envs.registry import make_env
    from robustbench_rl.spaces.observations import to_tensor

    env, seen, seed = make_env(model.env), [], 0
    obs = env.reset(seed)
    while len(seen) < count * every:
        seen.append(to_tensor(obs[None]))
        obs, _, terminated, *_ = env.step(int(model.policy.scores(seen[-1], None).argmax()))
        if terminated:
            seed += 1
            obs = env.reset(seed)
    env.close()
    return torch.cat(seen[::every])


def episodes(*cells):
    """Made-up episode rows, from (model, attack, eps, returns)."""
    alike = {"env": "Catch", "length": 10, "truncated": False, "flags": "", "protocol": "p1", "eps_unit": "255"}
    alike["threat"] = "linf"
    rows = [
        alike
        | {"model": model, "attack": attack, "eps": eps, "episode": i, "seed": i, "return": value}
        | {"flips": 2 * bool(eps), "trace": f"t{value}", "game": f"g{value}"}
        for model, attack, eps, returns in cells
        for i, value in enumerate(returns)
    ]
    return pd.DataFrame(rows, columns=list(EPISODE_COLUMNS)).astype(EPISODE_COLUMNS)


def episodes_in(folder):
    return read_episodes(Path(folder, "episodes.csv"))


def start(line, **options):
    """The command line as a process of its own."""
    command = [sys.executable, "-m", "robustbench_rl", *line.split()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def dueling_state(actions):
    """Untrained weights in the layout of a BCL Atari checkpoint, and a function that computes with them."""
    net = nn.Module()
    net.cnn = nature_convs()
    net.advantage = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions))
    net.value = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(obs):
        features = net.cnn(obs).flatten(1)
        advantage = net.advantage(features)
        return net.value(features) + advantage - advantage.mean(1, keepdim=True)

    return net.state_dict(), forward


def nature_convs():
    return nn.Sequential(
        nn.Conv2d(1, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()
    )


def catch_mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(576, 16), nn.ReLU(), nn.Linear(16, 3))


def settings_for(agent, env, parent, chosen):
    return resolve_settings(agent, env, chosen, parent.history if parent else None)


PUSH = torch.tensor([1.0, 5.0, 100.0, 20.0])  # a linear policy that balances CartPole
SHORT = 60


def balancer():
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.stack([-PUSH, PUSH])
    return layer


def pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=SHORT)


def pole_episodes(model, env=pole, **settings):
    chosen = {"attack": "none", "episodes": 3, "workers": 1, "inputs": "raw"} | settings
    return rb.evaluate(model, env=env, per_episode=True, **chosen)
