"""A job: some episodes of one model under one attack or certificate, carrying all that it needs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from robustbench_rl.agents.runner import Runner
from robustbench_rl.attacks.base import Attack
from robustbench_rl.attacks.steering import Lookahead
from robustbench_rl.bounds.certifier import Certifier
from robustbench_rl.devices import has_fast_bfloat16, repeatable
from robustbench_rl.envs.effects import effects_of
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.evaluation.attacked import Attacked
from robustbench_rl.evaluation.blind import random_return
from robustbench_rl.evaluation.certified import Bounded
from robustbench_rl.evaluation.episodes import Episode, InPlay
from robustbench_rl.evaluation.lookahead import Planner
from robustbench_rl.evaluation.probes import gradient_flags
from robustbench_rl.evaluation.rollout import play
from robustbench_rl.evaluation.worst_case import Search
from robustbench_rl.leaderboard.columns import CLEAN
from robustbench_rl.zoo.model import Model

# In 1/255. Below this, PGD's steps are far finer than bfloat16 can hold, so `auto` searches in float32.
MIN_BFLOAT16_EPS = 4


@dataclass(frozen=True)
class Job:
    model: Model
    method: "Method"
    grid: tuple[float, ...]  # eps values in 1/255, played on the same seeds and in the same batches
    seeds: Sequence[int]
    max_steps: int
    device: torch.device
    cache: bool = True
    helpers: int = 0  # processes that step the games
    graphs: bool = True  # whether a GPU may capture CUDA graphs

    @property
    def eps(self) -> float:
        """The first, which stands for all: they have one `batch_key`."""
        return self.grid[0]

    @property
    def episodes(self) -> int:
        return len(self.grid) * len(self.seeds)

    def __call__(self) -> Iterator[Episode | InPlay]:
        with repeatable():
            yield from self.method.play(self)

    def runner(self, search_dtype: torch.dtype = torch.float32) -> Runner:
        model = self.model
        return Runner(model.name, model.policy, describe(model.env).obs_shape, self.device, search_dtype, self.graphs)

    @property
    def typical_steps(self) -> int:
        return min(describe(self.model.env).typical_steps, self.max_steps)

    @property
    def cost(self) -> float:
        """Rough work, in gradients. Stepping a game takes about as long as a few."""
        cached = self.cache and self.method.deterministic and self.model.policy.deterministic
        asked = describe(self.model.env).new_frames if cached and self.model.policy.stateless else 1
        return self.episodes * self.typical_steps * (asked * self.method.cost + 5)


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

    def batch_key(self, job: Job) -> Hashable:
        """Equal for the eps values that one job can play together."""
        return job.eps

    @abstractmethod
    def check(self, job: Job) -> None:
        """Raise now what `play` would raise on its first step."""

    @abstractmethod
    def play(self, job: Job) -> Iterator[Episode | InPlay]: ...

    def extra_columns(self, episode: Episode) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class UnderAttack(Method):
    label: str = CLEAN
    attack: Attack | Lookahead | None = None
    precision: str = "auto"
    skip_certified: bool = True
    whole_pixels: bool = False

    @property
    def cost(self) -> float:
        return self.attack.cost if self.attack else 0.0

    @property
    def deterministic(self) -> bool:
        return isinstance(self.attack, Attack) and self.attack.deterministic

    def check(self, job: Job) -> None:
        if self.attack and self.attack.needs_gradients:
            runner = job.runner()
            obs = runner.sample.clone().requires_grad_()
            try:
                with torch.enable_grad():
                    torch.autograd.grad(runner.policy.scores(obs, runner.initial_state(len(obs))).sum(), obs)
            except RuntimeError as error:
                raise UnsupportedError(
                    "It needs gradients, and none flows from the scores to the input. "
                    "Look for detach(), no_grad() or NumPy in the policy, or use --attack square."
                ) from error

    def batch_key(self, job: Job) -> Hashable:
        return job.eps >= MIN_BFLOAT16_EPS

    def deciders(self, job: Job) -> list[Attacked]:
        """One, or for lookahead one for each strategy."""
        worthwhile = job.eps >= MIN_BFLOAT16_EPS and has_fast_bfloat16(job.device)
        reduced = self.precision == "bf16" or (self.precision == "auto" and worthwhile)
        runner, certifier, env = job.runner(torch.bfloat16 if reduced else torch.float32), None, job.model.env
        if self.attack and self.skip_certified:
            with suppress(UnsupportedError):
                certifier = Certifier(runner)
        attacks = (
            self.attack.strategies(len(set(effects_of(env)))) if isinstance(self.attack, Lookahead) else [self.attack]
        )
        return [Attacked(runner, env, attack, certifier if attack else None, self.whole_pixels) for attack in attacks]

    def play(self, job: Job) -> Iterator[Episode | InPlay]:
        deciders, env = self.deciders(job), job.model.env
        flags = dict.fromkeys(job.grid, "")
        if self.attack and self.attack.needs_gradients:
            flags = gradient_flags(deciders[0].runner, env, job.grid)
        if isinstance(self.attack, Lookahead):
            planner = Planner(deciders, self.attack.horizon, job.max_steps, job.cache)
            events = planner.play(env, job.grid, job.seeds, job.helpers)
        else:
            events = play(env, deciders[0], job.grid, job.seeds, job.max_steps, job.cache, job.helpers)
        return (replace(event, flags=flags[event.eps]) if isinstance(event, Episode) else event for event in events)

    def extra_columns(self, episode: Episode) -> dict[str, Any]:
        return {"flags": episode.flags}


@dataclass(frozen=True, kw_only=True)
class Unattacked(UnderAttack):
    """The clean row. A random player also plays the seeds in `compared`, to give its returns a zero."""

    compared: range

    def play(self, job: Job) -> Iterator[Episode | InPlay]:
        for event in super().play(job):
            if isinstance(event, Episode) and event.seed in self.compared:
                event = replace(event, random_total=random_return(job.model.env, event.seed, job.max_steps))
            yield event

    def extra_columns(self, episode: Episode) -> dict[str, Any]:
        return {"random_return": episode.random_total}


@dataclass(frozen=True)
class UnderBounds(Method):
    """The certification rate, or with `worst` the greedy worst case."""

    backend: str
    worst: bool = False

    def decider(self, job: Job) -> Bounded:
        runner = job.runner()
        return Bounded(runner, Certifier(runner, self.backend), job.eps / 255, self.worst)

    def check(self, job: Job) -> None:
        self.decider(job)

    def play(self, job: Job) -> Iterator[Episode | InPlay]:
        return play(job.model.env, self.decider(job), job.grid, job.seeds, job.max_steps, job.cache, job.helpers)

    def extra_columns(self, episode: Episode) -> dict[str, Any]:
        return {"certified": episode.certified}


@dataclass(frozen=True, kw_only=True)
class UnderSearch(UnderBounds):
    """The absolute worst case."""

    budget: int

    @property
    def cost(self) -> float:
        return 20.0

    def check(self, job: Job) -> None:
        super().check(job)
        with closing(make_env(job.model.env)) as env:
            env.reset(job.seeds[0])
            env.snapshot()

    def play(self, job: Job) -> Iterator[Episode | InPlay]:
        events = Search(self.decider(job), job.max_steps, self.budget, job.cache).play(job.model.env, job.seeds)
        return (replace(event, eps=job.eps) if isinstance(event, Episode) else event for event in events)

    def extra_columns(self, episode: Episode) -> dict[str, Any]:
        return super().extra_columns(episode) | {"complete": episode.complete}
