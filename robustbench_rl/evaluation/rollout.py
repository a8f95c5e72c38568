"""The one rollout loop: many episodes at once, each played to its end."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.registry import make_env
from robustbench_rl.evaluation.episodes import Decider, Episode, Game, InPlay, group_by_start
from robustbench_rl.evaluation.stepper import Moves, Stepper

BATCH_EPISODES = {"cpu": 32, "cuda": 128}
LIVE_BATCHES = {"cpu": 1, "cuda": 2}  # with two, one batch's games are stepped while the other is attacked
_REPORT_SECONDS = 1.0
_CACHED_RUN = 256  # most steps that one episode takes from the cache before the others get a turn


def play(
    spec: EnvSpec, decider: Decider, grid: Sequence[float], seeds: Sequence[int], max_steps: int, cache: bool
) -> Iterator[Episode | InPlay]:
    """Yield each seed's episode at each eps as it ends. They run ahead on cached frames, so batches hold new ones."""
    runner, envs = decider.runner, [make_env(spec)]
    free, live, unmade = list(envs), list[Game](), Moves()
    waiting = deque(product(grid, group_by_start(envs[0], seeds, share=cache and decider.repeatable)))
    stepper, reported = Stepper(decider, max_steps, cache), time.monotonic()
    size = BATCH_EPISODES[runner.device.type]
    try:
        while waiting or live:
            while waiting and len(live) < size * LIVE_BATCHES[runner.device.type]:
                if not free:
                    envs.append(make_env(spec))
                    free.append(envs[-1])
                env, (eps, group) = free.pop(), waiting.popleft()
                live.append(Game(env, group, env.reset(group[0]), runner.initial_state(1), eps))
            decided = {id(game) for game, _ in unmade}
            batch = [game for game in live if id(game) not in decided][:size]
            moves = stepper.choose(batch, _CACHED_RUN, meanwhile=partial(stepper.make, unmade))
            stepper.make(unmade)
            unmade = moves
            if len(live) <= size:
                stepper.make(unmade)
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
