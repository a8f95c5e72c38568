"""An attack on the return: try each way to steer the agent in a copy of the game, and keep the worst."""

from collections.abc import Sequence
from dataclasses import dataclass

from robustbench_rl.agents.policy import Policy
from robustbench_rl.attacks.base import Attack
from robustbench_rl.attacks.choosing import STEERABLE
from robustbench_rl.attacks.episode import EpisodeAttack, Simulator, Trajectory
from robustbench_rl.attacks.steering import Steer
from robustbench_rl.envs.base import Repeats
from robustbench_rl.envs.registry import EnvInfo

# Where going back means replaying the game, a stretch lasts at least this share of it, so that the cost stays linear.
_LEAST_SHARE = 1 / 16


@dataclass
class Lookahead(EpisodeAttack):
    steps: int = 8
    horizon: int = 16
    deterministic = True
    needs_copies = True
    spaces = ("discrete",)
    threats = STEERABLE

    def __post_init__(self) -> None:
        self.cost = 5.0 * self.steps + 30  # several strategies, each stepping the game

    def refusal(self, policy: Policy, env: EnvInfo) -> str | None:
        if env.spec.source and env.spec.source.repeats == Repeats.NEVER:
            return f"It needs copies of the game, and {env.spec.id} does not repeat from its seed. Use effect."
        return None

    def strategies(self, effects: Sequence[int]) -> list[Attack | None]:
        """The attacks to try. An earlier one wins a tie, and None leaves the agent alone."""
        return [Steer(self.steps), *(Steer(self.steps, target) for target in sorted(set(effects))), None]

    def stretch(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> int:
        """For how many steps a strategy is tried, and then kept."""
        played = trajectories[0].length
        return self.horizon if simulator.has_snapshots else max(self.horizon, int(played * _LEAST_SHARE))

    def advance(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> list[Trajectory]:
        if trajectories[0].length == 0:
            for trajectory, totals in zip(trajectories, simulator.clean_totals(trajectories), strict=True):
                trajectory.memory = totals
        stretch, candidates = self.stretch(trajectories, simulator), []
        for strategy in self.strategies(simulator.effects):
            steered = simulator.play(trajectories, strategy, stretch)
            left_alone = simulator.play(steered, None, self.horizon)
            candidates.append(zip(map(_outlook, left_alone), steered, strict=True))
        return [min(options, key=lambda option: option[0])[1] for options in zip(*candidates, strict=True)]


def _outlook(future: Trajectory) -> tuple[float, ...]:
    """A sort key that is lower for futures worse for the agent. An unfinished one gets what clean play still earns."""
    clean_totals = future.memory
    to_come = 0.0 if future.ended else clean_totals[-1] - clean_totals[min(future.length, len(clean_totals) - 1)]
    return future.total + to_come, future.total, not future.ended, -future.regret
