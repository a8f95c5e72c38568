"""The games in which a director learns, and the count of their steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.director.pushing import Direct, inputs_of, pushing
from robustbench_rl.attacks.episode import Simulator, Trajectory
from robustbench_rl.attacks.victim import Victim

_SURVEYED_GAMES = 4
_MOST_SURVEYED_VALUES = 50_000_000


@dataclass
class Practice:
    simulator: Simulator
    gradient_steps: int | None
    steps: int = 0  # played so far
    games: int = 0

    def new_games(self, count: int) -> range:
        self.games += count
        return range(self.games - count, self.games)

    def step(self, live: Sequence[Trajectory], direct: Direct) -> list[Trajectory]:
        self.steps += len(live)
        return self.simulator.step(live, pushing(direct, self.gradient_steps))

    def returns(self, games: Sequence[int], direct: Callable[[Tensor, Tensor], Tensor], until: float) -> Tensor:
        """Of these games, cut off once `steps` reaches `until`. `direct` also gets each row's place among them."""
        live, places = self.simulator.start(games), torch.arange(len(games))
        totals = torch.zeros(len(games), dtype=torch.float64)
        while live:
            live = self.step(live, lambda inputs: direct(inputs, places))  # noqa: B023  (called at once)
            totals[places] = totals.new_tensor([each.total for each in live])
            going = [at for at, each in enumerate(live) if not each.ended and self.steps < until]
            live, places = [live[at] for at in going], places[going]
        return totals

    def survey(self, until: float) -> tuple[Tensor, float]:
        """A director's inputs in some clean play, and the mean size of a step's reward."""
        inputs, earned = list[Tensor](), 0.0

        def look(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
            inputs.append(inputs_of(victim, obs))
            return obs

        live = self.simulator.start(self.new_games(_SURVEYED_GAMES))
        while live:
            after = self.simulator.step(live, look)
            self.steps += len(live)
            earned += sum(abs(later.total - earlier.total) for earlier, later in zip(live, after, strict=True))
            enough = self.steps >= until or self.steps * inputs[0].shape[1] > _MOST_SURVEYED_VALUES
            live = [each for each in after if not (each.ended or enough)]
        return torch.cat(inputs), earned / self.steps
