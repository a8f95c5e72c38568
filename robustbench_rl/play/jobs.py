"""A job: some episodes of one model under one attack or certificate, carrying all that it needs."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from robustbench_rl.accel.emulator_processes import open_envs
from robustbench_rl.accel.frame_cache import open_sharing_envs
from robustbench_rl.agents.runner import Runner
from robustbench_rl.devices import repeatable
from robustbench_rl.envs.base import Env
from robustbench_rl.envs.registry import describe
from robustbench_rl.play.episodes import EpisodeResult, InPlay
from robustbench_rl.zoo.model import Model

Learned = Mapping[str, Tensor]

GAME_STEP_COST = 5  # in gradients, roughly
_NEW_FRAMES, _NEW_STEPS = 0.1, 0.35  # typical shares, where games run together


@dataclass(frozen=True)
class Job:
    model: Model
    method: "Method"
    grid: tuple[float, ...]  # eps values, played on the same seeds and in the same batches
    seeds: Sequence[int]
    max_steps: int
    device: torch.device
    cache: bool = True
    emulator_processes: int = 0
    graphs: bool = True  # whether a GPU may capture CUDA graphs
    learned: Learned | None = None  # from the method's training stage; without it, the job trains first

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", self.model.in_play())

    @property
    def eps(self) -> float:
        """The first, which stands for all: they have one `batch_key`."""
        return self.grid[0]

    @property
    def episodes(self) -> int:
        return len(self.grid) * len(self.seeds)

    def __call__(self) -> Iterator[EpisodeResult | InPlay]:
        with repeatable():
            yield from self.method.play(self)

    def trained(self) -> "Job":
        """With what its method learns, if it lacks that. This takes the whole training's time."""
        if not self.method.has_training or self.learned is not None:
            return self
        stages = deque(self.method.train(self), maxlen=1)
        return replace(self, learned=stages.pop() if stages else {})

    def runner(self, search_dtype: torch.dtype = torch.float32) -> Runner:
        model, env = self.model, describe(self.model.env)
        return Runner(model.name, model.policy, env.obs_shape, env.action_space, self.device, search_dtype, self.graphs)

    @property
    def shares_steps(self) -> bool:
        """Whether games in the same state share their steps. That needs snapshots, which are slow between processes."""
        meet = describe(self.model.env).shares_steps and self.model.policy.deterministic
        return self.cache and meet and not self.emulator_processes

    @property
    def is_seen_to_draw(self) -> bool:
        """Whether the agent or the game is known to draw random numbers after the reset."""
        env = describe(self.model.env)
        return (
            env.spec.source.drew_in_steps if env.spec.source else env.may_draw
        ) or not self.model.policy.deterministic

    def open_games(self, count: int) -> AbstractContextManager[list[Env]]:
        if self.shares_steps:
            return open_sharing_envs(self.model.env, count)
        return open_envs(self.model.env, count, self.emulator_processes)

    @property
    def typical_steps(self) -> int:
        return min(describe(self.model.env).typical_steps, self.max_steps)

    @property
    def new_frames(self) -> float:
        """Roughly the share of its steps that the cache cannot answer."""
        cached = self.cache and self.method.deterministic and self.model.policy.deterministic
        meet = describe(self.model.env).seeds_converge
        return _NEW_FRAMES if cached and meet and self.model.policy.stateless else 1

    @property
    def step_cost(self) -> float:
        """Rough work, in gradients."""
        return self.new_frames * self.method.cost + GAME_STEP_COST * (_NEW_STEPS if self.shares_steps else 1)

    @property
    def cost(self) -> float:
        return self.episodes * self.typical_steps * self.step_cost


@dataclass(frozen=True)
class Method(ABC):
    """How the episodes of one leaderboard row are played."""

    label: str
    definition: dict[str, Any] = field(default_factory=dict, kw_only=True)

    @property
    def cost(self) -> float:
        return 1.0

    @property
    def deterministic(self) -> bool:
        """Whether a frame that is met again costs nothing."""
        return False

    @property
    def plans(self) -> bool:
        """Whether it plays many futures for each episode."""
        return False

    @property
    def plays_clean(self) -> bool:
        """Whether its episodes are the clean ones, which need be played only once for all such rows."""
        return False

    @property
    def has_training(self) -> bool:
        return False

    def could_foresee(self, job: Job) -> bool:
        """Whether its result would differ if its copies of the game shared the real episode's random draws."""
        return False

    def precision_used(self, job: Job, fast_bfloat16: bool) -> str | None:
        """The precision of the attack's search, on a machine with or without fast bfloat16. None without a search."""
        return None

    def in_precision(self, precision: str) -> "Method":
        return self

    def batch_key(self, job: Job) -> Hashable:
        """A key that is equal for the eps values that one job can play in the same batches."""
        return job.eps

    @abstractmethod
    def check(self, job: Job) -> None:
        """Raise now what `play` would raise on its first step."""

    def train(self, job: Job) -> Iterator[Learned]:
        """Go on from `job.learned`, yielding all that is learnt now and then."""
        return iter(())

    @abstractmethod
    def play(self, job: Job) -> Iterator[EpisodeResult | InPlay]: ...

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        return {}
