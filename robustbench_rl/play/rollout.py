"""Playing many episodes at once for a score, by one actor's decisions."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import product

import numpy as np
import torch

from robustbench_rl.accel.frame_cache import FrameCache
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import RunError
from robustbench_rl.play.episodes import (
    Actor,
    Decision,
    EpisodeResult,
    InPlay,
    ScoredEpisode,
    group_by_start,
    in_play,
    step_together,
)
from robustbench_rl.play.jobs import Job
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.threats.ledger import TimeStep

BATCH_EPISODES = {"cpu": 64, "cuda": 128, "vectors": 128}
LIVE_BATCHES = {"cpu": 1, "cuda": 2}  # with two, one batch's games are stepped while the other is attacked
REPORT_SECONDS = 1.0
# Most steps that episodes take from the cache while others wait for an attack. A GPU gains little from a fuller batch.
_CACHED_RUN = {"cpu": 256, "cuda": 4}


def batch_episodes(job: Job) -> int:
    """Rows of vectors cost so little that a CPU too gains from many."""
    is_vector = len(describe(job.model.env).obs_shape) == 1
    return BATCH_EPISODES["vectors" if is_vector else job.device.type]


def roll_out(job: Job, actor: Actor) -> Iterator[EpisodeResult | InPlay]:
    """Play a job, and yield each episode as it ends. Episodes run ahead on cached frames, so batches hold new ones."""
    spec, kind = job.model.env, job.device.type
    waiting = deque(product(job.grid, group_by_start(spec, job.seeds, share=job.cache and actor.repeatable)))
    stepper, reported = Stepper(actor, FrameCache() if job.cache else None), time.monotonic()
    size, live, under_way = batch_episodes(job), list[ScoredEpisode](), Moves()
    with job.open_games(min(len(waiting), size * LIVE_BATCHES[kind])) as free:
        while waiting or live:
            while waiting and free:
                eps, seeds = waiting.popleft()
                live.append(ScoredEpisode.start(free.pop(), seeds, actor.runner, eps, job.max_steps))
            moves = stepper.choose([episode for episode in live if episode not in under_way][:size], _CACHED_RUN[kind])
            finish_moves(under_way)
            under_way = moves
            if len(live) <= size:  # there is no other batch to work on meanwhile
                finish_moves(under_way)
                under_way = {}
            for episode in live:
                if episode.ended:
                    free.append(episode.env)
                    yield from episode.results()
            live = [episode for episode in live if not episode.ended]
            if time.monotonic() - reported > REPORT_SECONDS:
                yield in_play(live)
                reported = time.monotonic()


# A decision that the game has been told of. A game in another process works on it until it is finished.
Moves = dict[ScoredEpisode, Decision]


def start_moves(episodes: Sequence[ScoredEpisode], decisions: Sequence[Decision]) -> Moves:
    moves = dict(zip(episodes, decisions, strict=True))
    for episode, decision in moves.items():
        if decision.ledger:
            episode.enter(decision.ledger)
        episode.env.step_async(decision.action)
    return moves


def finish_moves(moves: Moves) -> None:
    steps = step_together(list(moves), [decision.action for decision in moves.values()])
    for (episode, decision), step in zip(moves.items(), steps, strict=True):
        episode.note(decision, step.reward)


def decide_together(actor: Actor, episodes: Sequence[ScoredEpisode]) -> list[Decision]:
    """Decide for all the episodes in one batch, and move the agent's memory on in each."""
    obs = to_tensor(np.array([episode.obs for episode in episodes]), actor.runner.device)
    states = [episode.state for episode in episodes if episode.state is not None]
    steps = [TimeStep._make((each.seeds[0], each.length, each.eps, each.other_draws, each.ledger)) for each in episodes]
    with torch.no_grad():
        decisions, state = actor.decide(obs, torch.cat(states) if states else None, steps)
    if state is not None:
        for episode, row in zip(episodes, state.split(1), strict=True):
            episode.state = row
    return decisions


class Stepper:
    """Steps episodes, and asks the actor only about frames that are not cached. `name` tells apart a cache's actors."""

    def __init__(self, actor: Actor, cache: FrameCache[Decision] | None, name: Hashable = None) -> None:
        self._actor, self._name = actor, name
        # With box actions, no frame comes twice.
        self._cache = cache if actor.runner.policy.stateless and actor.runner.action_space.choices else None
        self._largest_batch: int | None = None  # set once memory has run out

    def step(self, episodes: Sequence[ScoredEpisode]) -> None:
        finish_moves(self.choose(episodes))

    def choose(self, episodes: Sequence[ScoredEpisode], most_cached_steps: int = 1) -> Moves:
        """Each episode runs on while its frames are cached. One that meets a new frame gets a move to make."""
        if self._cache is None:
            return start_moves(episodes, self._decide(episodes))
        at_new_frames = self._run_on_cached_frames(self._cache, episodes, most_cached_steps)
        groups = self._group_equal_frames(at_new_frames)
        decisions = self._decide([group[0] for group in groups])
        moves = Moves()
        for group, decision in zip(groups, decisions, strict=True):
            if decision.reusable:
                self._cache.put(at_new_frames[group[0]], decision)
            moves |= start_moves(group, [decision] * len(group))
        return moves

    def _run_on_cached_frames(
        self, cache: FrameCache[Decision], episodes: Sequence[ScoredEpisode], most_steps: int
    ) -> dict[ScoredEpisode, Hashable]:
        """Play on while frames are cached. Returns the episodes that reach a new frame, each with that frame's key."""
        stopped: dict[ScoredEpisode, Hashable] = {}
        for _ in range(most_steps):
            running, decisions = [], []
            for episode in episodes:
                key = self._name, episode.frame, episode.eps
                if (decision := cache.get(key)) is None:
                    stopped[episode] = key
                else:
                    running.append(episode)
                    decisions.append(decision)
            finish_moves(start_moves(running, decisions))
            if not (episodes := [episode for episode in running if not episode.ended]):
                break
        return stopped

    def _group_equal_frames(self, keys: dict[ScoredEpisode, Hashable]) -> list[list[ScoredEpisode]]:
        groups: dict[Hashable, list[ScoredEpisode]] = {}
        for episode, key in keys.items():
            groups.setdefault(key if self._actor.repeatable else episode, []).append(episode)
        return list(groups.values())

    def _decide(self, episodes: Sequence[ScoredEpisode]) -> list[Decision]:
        """Decide for the episodes, in smaller batches if GPU memory runs out. No decision depends on its batch."""
        decisions: list[Decision] = []
        while batch := episodes[len(decisions) :][: self._largest_batch]:
            try:
                decisions += decide_together(self._actor, batch)
                continue
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise RunError("The GPU has too little memory for one episode. Try --device cpu.") from None
            self._largest_batch = len(batch) // 2
            self._actor.runner.free_memory()  # only now, since the exception held the batch's tensors
        return decisions
