"""The rollout loop: many episodes at once, each played to its end by one actor."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import product

from robustbench_rl.accel.frame_cache import FrameCache
from robustbench_rl.evaluation.episodes import Actor, Episode, EpisodeResult, InPlay, group_by_start, in_play
from robustbench_rl.evaluation.jobs import Job
from robustbench_rl.evaluation.stepper import Move, Stepper, make

BATCH_EPISODES = {"cpu": 64, "cuda": 128}
LIVE_BATCHES = {"cpu": 1, "cuda": 2}  # with two, one batch's games are stepped while the other is attacked
REPORT_SECONDS = 1.0
# Most steps that episodes take from the cache while others wait for an attack. A GPU gains little from a fuller batch.
_CACHED_RUN = {"cpu": 256, "cuda": 4}


def roll_out(job: Job, actor: Actor) -> Iterator[EpisodeResult | InPlay]:
    """Yield each seed's episode at each eps as it ends. They run ahead on cached frames, so batches hold new ones."""
    spec, kind = job.model.env, job.device.type
    waiting = deque(product(job.grid, group_by_start(spec, job.seeds, share=job.cache and actor.repeatable)))
    stepper, reported = Stepper(actor, FrameCache() if job.cache else None), time.monotonic()
    size, live, under_way = BATCH_EPISODES[kind], list[Episode](), list[Move]()
    with job.open_games(min(len(waiting), size * LIVE_BATCHES[kind])) as free:
        while waiting or live:
            while waiting and free:
                eps, seeds = waiting.popleft()
                live.append(Episode.start(free.pop(), seeds, actor.runner, eps, job.max_steps))
            moving = {move.episode for move in under_way}
            moves = stepper.choose([episode for episode in live if episode not in moving][:size], _CACHED_RUN[kind])
            make(under_way)
            under_way = moves
            if len(live) <= size:  # there is no other batch to work on meanwhile
                make(under_way)
                under_way = []
            for episode in live:
                if episode.ended:
                    free.append(episode.env)
                    yield from episode.results()
            live = [episode for episode in live if not episode.ended]
            if time.monotonic() - reported > REPORT_SECONDS:
                yield in_play(live)
                reported = time.monotonic()
