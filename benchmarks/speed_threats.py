"""What each threat costs, beside a plain batched loop that does the same work: python benchmarks/speed_threats.py

Both sides play the same number of games for the same number of steps, on one core. A run without an attack is taken
from ours, so that what is compared is the attacked play.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import numpy as np
import plain
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import robustbench_rl as rb
from robustbench_rl.envs.registry import make_env
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.specs.catalogue import THREATS

GAMES, PGD_STEPS = 20, 30
Disturb = Callable[[nn.Module, Tensor, float], Tensor]


def ascent(step: Callable[[Tensor, Tensor, float], Tensor]) -> Disturb:
    """`step` gives the next change from the present one and its gradient."""

    def attack(network: nn.Module, obs: Tensor, eps: float) -> Tensor:
        action, change = network(obs).argmax(1), torch.zeros_like(obs)
        for _ in range(PGD_STEPS):
            with torch.enable_grad():
                loss = F.cross_entropy(network(obs + change.requires_grad_()), action, reduction="sum")
                (gradient,) = torch.autograd.grad(loss, change)
            change = (obs + step(change.detach(), gradient, eps)).clamp(0, 1) - obs
        return obs + change

    return attack


def l2_step(change: Tensor, gradient: Tensor, eps: float) -> Tensor:
    return (change + eps / 2550 * F.normalize(gradient.flatten(1)).view_as(change)).renorm(2, 0, eps / 255)


def l0_step(change: Tensor, gradient: Tensor, eps: float) -> Tensor:
    moved = change.flatten(1) + F.normalize(gradient.flatten(1), p=torch.inf)
    places = moved.abs().topk(int(eps)).indices
    return torch.zeros_like(moved).scatter(1, places, moved.gather(1, places)).view_as(change)


def worst_of(versions: Callable[[Tensor, float], Iterator[Tensor]]) -> Disturb:
    def attack(network: nn.Module, obs: Tensor, eps: float) -> Tensor:
        clean, tried = network(obs), torch.stack([obs, *versions(obs, eps)])
        values = torch.stack([clean.gather(1, network(each).argmax(1, keepdim=True))[:, 0] for each in tried])
        return tried[values.argmin(0), torch.arange(len(obs))]

    return attack


def brightened(obs: Tensor, eps: float) -> Iterator[Tensor]:
    return ((obs + share * eps / 255).clamp(0, 1) for share in (1, -1, 0.5, -0.5))


def blurred(obs: Tensor, eps: float) -> Iterator[Tensor]:
    for deviation in (eps, eps / 2):
        weights = (-((torch.arange(-(reach := round(3 * eps)), reach + 1) / deviation) ** 2) / 2).softmax(0)
        padded, kernel = F.pad(obs, [reach] * 4, "replicate"), weights.repeat(frames := obs.shape[1], 1, 1, 1)
        yield F.conv2d(F.conv2d(padded, kernel, groups=frames), kernel.mT, groups=frames)


def shifted(obs: Tensor, eps: float) -> Iterator[Tensor]:
    padded, side = F.pad(obs, [1] * 4, "replicate"), obs.shape[2]
    corners = ((top, left) for top in range(3) for left in range(3) if (top, left) != (1, 1))
    return (padded[:, :, top : top + side, left : left + side] for top, left in corners)


def rotated(obs: Tensor, eps: float) -> Iterator[Tensor]:
    for angle in np.radians([eps, -eps, eps / 2, -eps / 2]):
        turn = obs.new_tensor([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0]])
        grid = F.affine_grid(turn.expand(len(obs), 2, 3), list(obs.shape), align_corners=False)
        yield F.grid_sample(obs, grid, padding_mode="border", align_corners=False)


def delayed() -> Callable[[Tensor, float], Iterator[Tensor]]:
    past: list[Tensor] = []

    def versions(obs: Tensor, eps: float) -> Iterator[Tensor]:
        yield from past
        past[:] = [*past, obs][-int(eps) :]

    return versions


def unchanged(network: nn.Module, obs: Tensor, eps: float) -> Tensor:
    return obs


def noisy(network: nn.Module, obs: Tensor, eps: float) -> Tensor:
    return (obs + eps / 255 * torch.randn_like(obs)).clamp(0, 1)


# For each threat: the agent, our attack, the steps of an episode, and the plain loop's attack.
CELLS: dict[str, tuple[str, str, int, Disturb]] = {
    "l2": ("pong-sticky", "pgd", 60, ascent(l2_step)),
    "l2-episode": ("pong-sticky", "pgd", 60, ascent(l2_step)),
    "l0": ("pong-sticky", "pgd", 60, ascent(l0_step)),
    "action": ("pong-sticky", "greedy", 300, unchanged),
    "delay": ("pong-sticky", "greedy", 300, worst_of(delayed())),
    "noise": ("pong-sticky", "random", 300, noisy),
    "brightness": ("pong-sticky", "greedy", 300, worst_of(brightened)),
    "blur": ("pong-sticky", "greedy", 300, worst_of(blurred)),
    "shift": ("pong-sticky", "greedy", 300, worst_of(shifted)),
    "rotation": ("pong-sticky", "greedy", 300, worst_of(rotated)),
    "mass": ("halfcheetah-ppo-sa", "random", 1000, unchanged),
    "friction": ("halfcheetah-ppo-sa", "random", 1000, unchanged),
}


@torch.no_grad()
def plain_seconds(model: rb.Model, disturb: Disturb, eps: float, steps: int) -> float:
    """It counts flips, as we do."""
    network, started = plain.plain_network(model).requires_grad_(False), time.perf_counter()
    with ExitStack() as stack:
        games = [stack.enter_context(closing(make_env(model.env))) for _ in range(GAMES)]
        frames, space = [game.reset(seed) for seed, game in enumerate(games)], games[0].action_space
        for _ in range(steps):
            obs = to_tensor(np.stack(frames))
            _, actions = (space.greedy(network(each)).tolist() for each in (obs, disturb(network, obs, eps)))
            frames = [game.step(action).obs for game, action in zip(games, actions, strict=True)]
    return time.perf_counter() - started


def our_seconds(model: rb.Model, steps: int, **settings: object) -> float:
    started = time.perf_counter()
    rb.evaluate(model, episodes=GAMES, max_steps=steps, workers=1, per_episode=True, **settings)  # type: ignore[arg-type]
    return time.perf_counter() - started


def main() -> None:
    torch.set_num_threads(1)
    print("| Threat | eps | Attack | Our steps a second | Plain | Ratio |\n|---|---|---|---|---|---|")
    clean: dict[tuple[str, int], float] = {}
    for threat, (name, attack, steps, disturb) in CELLS.items():
        model, eps = rb.load_model(name), THREATS[threat].eps.usual[0 if threat == "shift" else 1]
        if (name, steps) not in clean:
            our_seconds(model, 2, attack="random")  # sets much up
            clean[name, steps] = our_seconds(model, steps, attack="none")
        ours = our_seconds(model, steps, threat=threat, attack=attack, eps=eps) - clean[name, steps]
        theirs = plain_seconds(model, disturb, eps, steps)
        rates = (f"{GAMES * steps / seconds:.0f}" for seconds in (ours, theirs))
        print(f"| `{threat}` | {eps} | `{attack}` | {' | '.join(rates)} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
