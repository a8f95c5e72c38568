"""How a run uses its machine: threads, processes that step games, precision and memory."""

import math
import os
from typing import NamedTuple, Self

import torch
from torch import nn

from robustbench_rl.devices import has_fast_bfloat16
from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.networks.architecture import NATURE_CONVS
from robustbench_rl.networks.network import CardNetwork, Network
from robustbench_rl.networks.user import UserNetwork
from robustbench_rl.specs.catalogue import DEFENCES, NO_DEFENCE
from robustbench_rl.specs.learners import DQNSettings, PPOSettings
from robustbench_rl.specs.training import Settings

_FRAMES_FOR_EACH_THREAD = 128  # of a small network's batch. With fewer, threads wait more than they work.


class Resources(NamedTuple):
    threads: int = 1
    emulator_processes: int = 0  # beside this one
    bfloat16: bool = False  # in the updates

    @classmethod
    def best(cls, network: CardNetwork, settings: Settings, env: EnvSpec, device: torch.device, cores: int) -> Self:
        large = _is_large(network) and device.type == "cpu"
        on_atari, by_turns = family(env.id) == "atari", isinstance(settings, PPOSettings)
        threads = cores if large else 1
        if on_atari and by_turns and device.type == "cpu":
            threads = max(threads, min(cores, settings.batch_size // _FRAMES_FOR_EACH_THREAD))
        # A core that also computes only slows both, but PPO plays and learns by turns.
        playing_threads = 1 if by_turns else threads
        # Only DQN's standard loss is kept apart from the robust one, whose eps bfloat16 cannot hold.
        if isinstance(settings, DQNSettings) and settings.robust in (NO_DEFENCE, *DEFENCES):
            pays = large or (on_atari and device.type == "cpu")
        else:
            pays = large and settings.robust == NO_DEFENCE
        reduced = pays and isinstance(network, Network) and has_fast_bfloat16(device)
        return cls(threads, cores - playing_threads if on_atari else 0, reduced)


def _is_large(network: CardNetwork) -> bool:
    if isinstance(network, UserNetwork):
        convs = sum(isinstance(layer, nn.Conv2d) for layer in network.module.modules())
        return bool(network.architecture.impala) or convs >= len(NATURE_CONVS)
    return network.architecture.is_large


def memory_bytes() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def require_room(env: EnvSpec, settings: Settings) -> None:
    info = describe(env)
    values = math.prod(info.obs_shape)
    stored = values * (
        (1 if info.in_bytes and not settings.smooth else 4) + (4 if getattr(settings, "perturb_once", False) else 0)
    )
    needs = {flags: count * stored for flags, count in settings.stored_steps().items()}
    needs["--batch-size"] = settings.batch_size * values * 4
    for flags, size in needs.items():
        if size > memory_bytes():
            raise UsageError(
                f"With this {flags}, the run needs {size / 1e9:,.1f} GB for observations, and this machine has "
                f"{memory_bytes() / 1e9:,.1f} GB. Lower it."
            )
