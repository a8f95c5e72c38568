"""The absolute worst case: the lowest return over every sequence of possible actions."""

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from robustbench_rl.accel.frame_cache import CACHE_ENTRIES, frame_key
from robustbench_rl.envs.base import Env, EnvSpec, Observation
from robustbench_rl.envs.registry import make_env
from robustbench_rl.envs.rewards import least_return
from robustbench_rl.evaluation.under_bounds import BoundedActor, UnderBounds
from robustbench_rl.play.episodes import (
    Decision,
    EpisodeResult,
    InPlay,
    chained,
    game_of,
    group_by_start,
    trace_of,
)
from robustbench_rl.play.jobs import Job
from robustbench_rl.spaces.base import ActionSpace
from robustbench_rl.spaces.observations import to_tensor

MAX_FRONTIER = 4096  # snapshots alive at once


@dataclass(frozen=True, slots=True)
class _Path:
    before: "_Path | None"
    decision: Decision
    history: bytes


@dataclass(slots=True)
class _Node:
    snapshot: Hashable
    obs: Observation
    key: bytes
    total: float = 0.0
    path: _Path | None = None
    greedy: bool = True  # whether the greedy worst case passes through this state
    clean: bool = True  # whether clean play does


class WorstCaseSearch:
    """Breadth first, one game step at a time, merging paths that reach the same state.

    Out of budget, it follows only clean play, the greedy worst case and the path that is lowest so far.
    The result is then a return that some possible sequence reaches: an estimate. What the paths had earned by then
    gives a lower bound, if the game's rewards do.
    """

    def __init__(self, actor: BoundedActor, max_steps: int, budget: int, cache: bool) -> None:
        self._actor, self._max_steps, self._budget, self._cache = actor, max_steps, budget, cache
        self._known: dict[bytes, list[Decision]] = {}

    def play(self, spec: EnvSpec, seeds: Sequence[int]) -> Iterator[EpisodeResult | InPlay]:
        groups = group_by_start(spec, seeds, share=self._cache)
        with closing(make_env(spec)) as env:
            for group in groups:
                for event in self._search(env, group[0]):
                    yield from (
                        [replace(event, seed=seed) for seed in group] if isinstance(event, EpisodeResult) else [event]
                    )

    def _search(self, env: Env, seed: int) -> Iterator[EpisodeResult | InPlay]:
        obs = env.reset(seed)
        first_frame = frame_key(obs)
        frontier = [_Node(env.snapshot(), obs, first_frame)]
        worst: tuple[float, _Path, bool] | None = None
        spent, depth, complete, reported, least = 0, 0, True, time.monotonic(), math.inf
        while frontier:
            depth += 1
            options = self._options(frontier)
            wanted = sum(len(options[node.key]) for node in frontier)
            if wanted > 1 and (spent + wanted > self._budget or wanted > MAX_FRONTIER):
                complete, lowest = False, min(frontier, key=lambda node: node.total)
                least = min(least, least_return(env.spec.id, lowest.total))
                frontier = [node for node in frontier if node.greedy or node.clean or node is lowest]
            spent += wanted
            reached: dict[Hashable, _Node] = {}
            for node in frontier:
                for rank, decision in enumerate(options[node.key]):
                    greedy, clean = node.greedy and rank == 0, node.clean and not decision.flipped
                    if not (complete or clean or rank == 0):
                        continue
                    env.restore(node.snapshot)
                    obs, reward, terminated, truncated, _ = env.step(decision.action)
                    frame, before = frame_key(obs), node.path.history if node.path else first_frame
                    total, path = node.total + reward, _Path(node.path, decision, chained(before, frame, reward))
                    if not (terminated or truncated or depth >= self._max_steps):
                        _merge(reached, _Node(env.snapshot(), obs, frame, total, path, greedy, clean))
                    elif worst is None or total < worst[0]:
                        worst = total, path, not terminated
            frontier = list(reached.values())
            if time.monotonic() - reported > 1:
                yield InPlay([depth])
                reported = time.monotonic()
        assert worst is not None
        bound = min(least, worst[0]) if math.isfinite(least) else None
        yield replace(_result(seed, *worst, complete, env.action_space), lower_bound=bound)

    def _options(self, nodes: list[_Node]) -> dict[bytes, list[Decision]]:
        if not self._cache or len(self._known) > CACHE_ENTRIES:
            self._known.clear()
        new = list({node.key: node.obs for node in nodes if node.key not in self._known}.items())
        for start in range(0, len(new), 256):
            keys, frames = zip(*new[start : start + 256], strict=True)
            with torch.no_grad():
                found = self._actor.options(to_tensor(np.stack(frames), self._actor.runner.device))
            self._known.update(zip(keys, found, strict=True))
        return self._known


def _merge(reached: dict[Hashable, _Node], node: _Node) -> None:
    kept = reached.setdefault((node.snapshot, node.key), node)
    kept.greedy |= node.greedy
    kept.clean |= node.clean
    if node.total < kept.total:
        kept.total, kept.path = node.total, node.path


def _result(
    seed: int, total: float, path: _Path | None, truncated: bool, complete: bool, space: ActionSpace
) -> EpisodeResult:
    decisions, game = [], game_of(path.history) if path else ""
    while path:
        decisions.append(path.decision)
        path = path.before
    flips, certified = sum(d.flipped for d in decisions), sum(d.certified for d in decisions)
    trace = trace_of([decision.action for decision in reversed(decisions)], space)
    return EpisodeResult(seed, total, len(decisions), truncated, flips, certified, trace, game, complete)


@dataclass(frozen=True, kw_only=True)
class UnderSearch(UnderBounds):
    """The absolute worst case."""

    budget: int

    @property
    def cost(self) -> float:
        return 20.0

    @property
    def plans(self) -> bool:
        return True

    def check(self, job: Job) -> None:
        super().check(job)
        with closing(make_env(job.model.env)) as env:
            env.reset(job.seeds[0])
            env.snapshot()

    def play(self, job: Job) -> Iterator[EpisodeResult | InPlay]:
        actor = self.actor(job)
        assert isinstance(actor, BoundedActor)
        events = WorstCaseSearch(actor, job.max_steps, self.budget, job.cache).play(job.model.env, job.seeds)
        return (replace(event, eps=job.eps) if isinstance(event, EpisodeResult) else event for event in events)

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        return super().extra_columns(result) | {"complete": result.complete, "lower_bound": result.lower_bound}
