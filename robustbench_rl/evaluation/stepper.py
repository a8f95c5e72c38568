"""Asking a decider about many games at once, and remembering its answers."""

from collections import OrderedDict
from collections.abc import Hashable

import numpy as np
import torch

from robustbench_rl.agents.observations import to_tensor
from robustbench_rl.errors import RunError
from robustbench_rl.evaluation.episodes import Decider, Decision, Game, Moment, frame_key

CACHE_ENTRIES = 250_000  # about 70 MB

Moves = list[tuple[Game, Decision]]  # decided, and not yet made


class Stepper:
    """Moves games on by a decider, remembering the decision for each frame and eps where that changes nothing."""

    def __init__(self, decider: Decider, max_steps: int, cache: bool, share_of_cache: float = 1.0) -> None:
        self._decider, self._max_steps = decider, max_steps
        self._room = int(CACHE_ENTRIES * share_of_cache) if cache and decider.runner.policy.stateless else 0
        self._known = OrderedDict[Hashable, Decision]()
        self._most_rows: int | None = None  # set once memory has run out

    def advance(self, games: list[Game]) -> None:
        """Each game takes one step."""
        self.make(self.choose(games))

    def make(self, moves: Moves) -> None:
        for game, decision in moves:
            game.take(decision, self._max_steps)

    def choose(self, games: list[Game], most: int = 1) -> Moves:
        """Each game takes up to `most` steps while its frames are known. A new frame gives a move to make."""
        if not self._room:
            return _announced(list(zip(games, self._decide(games), strict=True)))
        known, asking, moves = self._known, dict[Hashable, tuple[Hashable, list[Game]]](), Moves()
        while games and (most := most - 1) >= 0:
            recalled = Moves()
            for game in games:
                if (key := (frame_key(game.obs), game.eps)) in known:
                    known.move_to_end(key)
                    recalled.append((game, known[key]))
                else:
                    asking.setdefault(key if self._decider.repeatable else id(game), (key, []))[1].append(game)
            self.make(_announced(recalled))
            games = [game for game, _ in recalled if not game.result]
        decisions = self._decide([alike[0] for _, alike in asking.values()])
        for (frame, alike), decision in zip(asking.values(), decisions, strict=True):
            if decision.reusable:
                known[frame] = decision
            moves += [(game, decision) for game in alike]
        while len(known) > self._room:
            known.popitem(last=False)
        return _announced(moves)

    def _decide(self, games: list[Game]) -> list[Decision]:
        """In smaller batches whenever the GPU's memory runs out. No decision depends on its batch."""
        decisions: list[Decision] = []
        while batch := games[len(decisions) :][: self._most_rows]:
            try:
                decisions += self._decide_together(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise RunError("The GPU has too little memory for one episode. Try --device cpu.") from None
                self._most_rows = len(batch) // 2
        return decisions

    def _decide_together(self, games: list[Game]) -> list[Decision]:
        obs = to_tensor(np.stack([game.obs for game in games]), self._decider.runner.device)
        states = [game.state for game in games if game.state is not None]
        moments = [Moment(game.seeds[0], len(game.actions), game.eps) for game in games]
        with torch.no_grad():
            decisions, state = self._decider.decide(obs, torch.cat(states) if states else None, moments)
        if state is not None:
            for game, row in zip(games, state.split(1), strict=True):
                game.state = row
        return decisions


def _announced(moves: Moves) -> Moves:
    for game, decision in moves:
        game.env.announce(decision.action)
    return moves
