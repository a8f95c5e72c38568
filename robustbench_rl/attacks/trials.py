"""Finding which of a few ways to attack does most harm, in games on other seeds than those that are scored."""

import torch
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.episode import Perturb, Simulator
from robustbench_rl.attacks.victim import Victim

_FIRST_GAME = 40_000
_LEAST_STEPS = 500  # of each game, however many offsets there are
_MOST_GAMES = 256  # of all the offsets together


def offset_by(offsets: Tensor) -> Perturb:
    """Adds an offset, or one for each row, to the choice that changes nothing."""

    def perturb(victim: Victim, obs: Tensor, eps: Tensor, rng: Draws) -> Tensor:
        return victim._threat.ball(obs, eps).project(victim._threat.idle(obs) + offsets.to(obs))

    return perturb


def least_scoring(offsets: Tensor, simulator: Simulator, budget: int) -> Tensor:
    """The one of `offsets` under which the agent earns least. All play the same games, for about `budget` steps."""
    if len(offsets) == 1:
        return offsets[0]
    usual_length = min(simulator._game.typical_steps, simulator._max_steps)
    games = max(min(budget // usual_length, _MOST_GAMES) // len(offsets), 1)
    live = simulator.start([_FIRST_GAME + game for _ in offsets for game in range(games)])
    places, totals = torch.arange(len(live)), torch.zeros(len(live), dtype=torch.float64)
    for _ in range(max(budget // len(live), min(usual_length, _LEAST_STEPS))):
        live = simulator.step(live, offset_by(offsets[places // games]))
        totals[places] = totals.new_tensor([each.total for each in live])
        if not (going := [at for at, each in enumerate(live) if not each.ended]):
            break
        live, places = [live[at] for at in going], places[going]
    return offsets[totals.view(len(offsets), games).sum(1).argmin()]
