"""The one rollout loop: many episodes at once, each played to its end."""

import hashlib
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.agents.policy import State
from robustbench_rl.agents.runner import Runner
from robustbench_rl.envs.base import Env, EnvSpec, Observation
from robustbench_rl.envs.registry import make_env
from robustbench_rl.errors import UsageError

LIVE_EPISODES = {"cpu": 32, "cuda": 256}
CACHE_ENTRIES = 250_000  # about 50 MB
_REPORT_SECONDS = 1.0
_CACHED_RUN = 256  # most steps that one episode takes from the cache before the others get a turn


class Decision(NamedTuple):
    action: int
    flipped: bool = False
    certified: bool = False
    reusable: bool = False  # whether this frame always gives this decision


class Decider(Protocol):
    runner: Runner
    repeatable: bool  # whether equal observations and states always give equal decisions

    def decide(self, obs: Tensor, state: State, moments: list[tuple[int, int]]) -> tuple[list[Decision], State]:
        """`moments` holds each row's episode seed and step, which key its random draws."""


@dataclass(frozen=True)
class Episode:
    seed: int
    total: float = 0.0
    length: int = 0
    truncated: bool = False
    flips: int = 0
    certified: int = 0
    trace: str = ""  # a fingerprint of the action sequence
    complete: bool = True  # False if a search ran out of budget


class InPlay(NamedTuple):
    """Progress: the lengths so far of the unfinished episodes."""

    lengths: list[int]


def trace_of(actions: Sequence[int]) -> str:
    # The letter keeps spreadsheets from reading digits such as 12e45 as a number.
    return "t" + hashlib.sha256(np.array(actions, "<i4").tobytes()).hexdigest()[:12]


def frame_key(obs: Observation) -> bytes:
    return hashlib.sha256(obs.tobytes()).digest()


def group_by_start(env: Env, seeds: Sequence[int], share: bool) -> list[list[int]]:
    """With `share`, seeds that give the same game are grouped, to be played once."""
    groups: dict[Hashable, list[int]] = {}
    for seed in seeds:
        groups.setdefault(env.start_key(seed) if share else seed, []).append(seed)
    return list(groups.values())


@dataclass
class _Game:
    env: Env
    seeds: list[int]
    obs: Observation
    state: State
    actions: list[int] = field(default_factory=list)
    total: float = 0.0
    flips: int = 0
    certified: int = 0
    result: Episode | None = None

    def take(self, decision: Decision, max_steps: int) -> None:
        self.obs, reward, terminated, truncated = self.env.step(decision.action)
        self.actions.append(decision.action)
        self.total += reward
        self.flips += decision.flipped
        self.certified += decision.certified
        if terminated or truncated or len(self.actions) >= max_steps:
            if not np.isfinite(self.total):
                raise UsageError(f"{self.env.spec.id} gave a reward that is not a finite number.")
            counts = len(self.actions), not terminated, self.flips, self.certified
            self.result = Episode(self.seeds[0], self.total, *counts, trace_of(self.actions))


def play(
    spec: EnvSpec, decider: Decider, seeds: Sequence[int], max_steps: int, cache: bool
) -> Iterator[Episode | InPlay]:
    """Yield each episode as it ends. Episodes run ahead on cached frames, so batches hold only new ones."""
    runner, envs = decider.runner, [make_env(spec)]
    free, live = list(envs), list[_Game]()
    waiting = deque(group_by_start(envs[0], seeds, share=cache and decider.repeatable))
    known: OrderedDict[bytes, Decision] | None = OrderedDict() if cache and runner.policy.stateless else None
    reported = time.monotonic()
    try:
        while waiting or live:
            while waiting and len(live) < LIVE_EPISODES[runner.device.type]:
                if not free:
                    envs.append(make_env(spec))
                    free.append(envs[-1])
                env, group = free.pop(), waiting.popleft()
                live.append(_Game(env, group, env.reset(group[0]), runner.initial_state(1)))
            if known is None:
                for game, decision in zip(live, _decide(decider, live), strict=True):
                    game.take(decision, max_steps)
            else:
                _advance_with_cache(decider, live, known, max_steps)
            for game in live:
                if game.result:
                    free.append(game.env)
                    yield from (replace(game.result, seed=seed) for seed in game.seeds)
            live = [game for game in live if not game.result]
            if time.monotonic() - reported > _REPORT_SECONDS:
                yield InPlay([len(game.actions) for game in live for _ in game.seeds])
                reported = time.monotonic()
    finally:
        for env in envs:
            env.close()


def _decide(decider: Decider, games: list[_Game]) -> list[Decision]:
    obs = to_tensor(np.stack([game.obs for game in games]), decider.runner.device)
    states = [game.state for game in games if game.state is not None]
    moments = [(game.seeds[0], len(game.actions)) for game in games]
    with torch.no_grad():
        decisions, state = decider.decide(obs, torch.cat(states) if states else None, moments)
    if state is not None:
        for game, row in zip(games, state.split(1), strict=True):
            game.state = row
    return decisions


def _advance_with_cache(
    decider: Decider, games: list[_Game], known: OrderedDict[bytes, Decision], max_steps: int
) -> None:
    asking: dict[Hashable, tuple[bytes, list[_Game]]] = {}
    for game in games:
        for _ in range(_CACHED_RUN):
            key = frame_key(game.obs)
            if key not in known:
                asking.setdefault(key if decider.repeatable else id(game), (key, []))[1].append(game)
                break
            known.move_to_end(key)
            game.take(known[key], max_steps)
            if game.result:
                break
    if not asking:
        return
    decisions = _decide(decider, [alike[0] for _, alike in asking.values()])
    for (key, alike), decision in zip(asking.values(), decisions, strict=True):
        if decision.reusable:
            known[key] = decision
        for game in alike:
            game.take(decision, max_steps)
    while len(known) > CACHE_ENTRIES:
        known.popitem(last=False)
