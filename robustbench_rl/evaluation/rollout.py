"""The one rollout loop: many episodes at once, each played to its end."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.helpers import open_envs
from robustbench_rl.evaluation.episodes import Decider, Episode, Game, InPlay, group_by_start
from robustbench_rl.evaluation.stepper import Moves, Stepper

BATCH_EPISODES = {"cpu": 32, "cuda": 128}
LIVE_BATCHES = {"cpu": 1, "cuda": 2}  # with two, one batch's games are stepped while the other is attacked
# Most steps that games take from the cache while others wait for an attack. A GPU gains little from a fuller batch.
_CACHED_RUN = {"cpu": 256, "cuda": 4}
_REPORT_SECONDS = 1.0


def play(
    spec: EnvSpec,
    decider: Decider,
    grid: Sequence[float],
    seeds: Sequence[int],
    max_steps: int,
    cache: bool,
    helpers: int,
) -> Iterator[Episode | InPlay]:
    """Yield each seed's episode at each eps as it ends. They run ahead on cached frames, so batches hold new ones."""
    runner, kind = decider.runner, decider.runner.device.type
    waiting = deque(product(grid, group_by_start(spec, seeds, share=cache and decider.repeatable)))
    stepper, reported = Stepper(decider, max_steps, cache), time.monotonic()
    size, live, unmade = BATCH_EPISODES[kind], list[Game](), Moves()
    with open_envs(spec, min(len(waiting), size * LIVE_BATCHES[kind]), helpers) as free:
        while waiting or live:
            while waiting and free:
                env, (eps, group) = free.pop(), waiting.popleft()
                live.append(Game(env, group, env.reset(group[0]), runner.initial_state(1), eps))
            decided = {id(game) for game, _ in unmade}
            moves = stepper.choose([game for game in live if id(game) not in decided][:size], _CACHED_RUN[kind])
            stepper.make(unmade)
            unmade = moves
            if len(live) <= size:
                stepper.make(unmade)
                unmade = []
            for game in live:
                if game.result:
                    free.append(game.env)
                    yield from (replace(game.result, seed=seed) for seed in game.seeds)
            live = [game for game in live if not game.result]
            if time.monotonic() - reported > _REPORT_SECONDS:
                yield InPlay([len(game.actions) for game in live for _ in game.seeds])
                reported = time.monotonic()
