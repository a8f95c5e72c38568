"""The seam between the evaluator and attacks that have a memory, a copy of the game or a training stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from robustbench_rl.agents.draws import Draws
from robustbench_rl.attacks.base import AnyAttack, Attack
from robustbench_rl.attacks.victim import Victim
from robustbench_rl.envs.base import Observation
from robustbench_rl.envs.registry import EnvInfo
from robustbench_rl.spaces.observations import to_tensor
from robustbench_rl.threats.base import Threat

Perturb = Callable[[Victim, Tensor, Tensor, Draws], Tensor]  # as `Attack.perturb`


@dataclass(eq=False)
class Trajectory:
    """An episode up to some step. Only a Simulator makes one."""

    length: int
    total: float
    """The return so far."""
    ended: bool
    truncated: bool
    """Whether it ended only for lack of time."""
    regret: float
    """Summed over the steps: the clean score of the clean action, less that of the action taken.

    With box actions: the most that any entry moved.
    """
    memory: Any
    """The attack's own, at first None. A continuation starts with the same object."""
    _obs: Observation = field(repr=False)
    _episode: Any = field(repr=False)
    _plan: tuple[Any, ...] = field(repr=False, default=())  # how each step was attacked, if it was only tried

    @property
    def _seed(self) -> int:
        return self._episode.seeds[0]

    def _actions_since(self, earlier: "Trajectory") -> tuple[Any, ...]:
        return tuple(self._episode.actions[earlier.length : self.length])

    @property
    def obs(self) -> Tensor:
        """The true observation at its end, without a batch axis, on the CPU."""
        return to_tensor(self._obs.copy())


class Copies(ABC):
    """Games in which an attack tries futures side by side: the same number for each of some episodes.

    They play under other random draws than the real episodes, and nothing that happens in them is scored. Arrays have
    a row for each copy, with those of one episode together.
    """

    obs: Tensor
    scores: Tensor  # the agent's, on `obs`
    total: NDArray[np.float64]  # the return since the start of the episode
    used: NDArray[np.float64]  # of the threat's ration: the squared length if that is limited, or else the steps
    ended: NDArray[np.bool_]
    truncated: NDArray[np.bool_]

    @abstractmethod
    def step(self, rows: NDArray[np.int64], perturb: Perturb) -> None:
        """One step of these copies, none of which has ended."""

    @abstractmethod
    def replace(self, sources: NDArray[np.int64]) -> None:
        """Each copy becomes what the copy at its entry is. One that others take after must stay itself."""


class Simulator(ABC):
    """Plays the agent in its game. Every frame is held to the threat model, and every action is the agent's own.

    An attack that needs copies gets no sight of the future. Its continuations are played under other random draws
    of the game and the agent, and the attacks of the one that it chooses are then repeated in the real game.
    """

    has_snapshots: bool
    """Whether the game can save its state. If not, going back means playing it again from its start."""
    _max_steps: int
    _threat: Threat
    _has_boundaries: bool  # see timing.has_boundaries
    _eps: float  # of the games that `start` begins
    _is_seen_to_draw: bool  # whether the game or the agent is known to draw after the reset
    attack_seed: int
    """Seed with this whatever the attack draws or learns."""
    learned: Mapping[str, Tensor]
    """What `EpisodeAttack.train` last yielded for this agent and eps. Empty before that."""

    @property
    @abstractmethod
    def effects(self) -> tuple[int, ...]:
        """As `Victim.effects`."""

    @abstractmethod
    def play(self, trajectories: Sequence[Trajectory], attack: Attack | str | None, steps: int) -> list[Trajectory]:
        """Each trajectory continued by `steps` steps or to its end: under an attack such as "pgd", or clean."""

    @abstractmethod
    def step(self, trajectories: Sequence[Trajectory], perturb: Perturb) -> list[Trajectory]:
        """Each continued by one step. `perturb` is called once, with a row for each. None may have ended."""

    @property
    @abstractmethod
    def _game(self) -> EnvInfo: ...

    @abstractmethod
    def _copies(self, trajectories: Sequence[Trajectory], count: int) -> Copies:
        """So many copies of each, in place of all earlier copies. The game must have snapshots."""

    @abstractmethod
    def clean_totals(self, trajectories: Sequence[Trajectory]) -> list[list[float]]:
        """For each, the return after 0, 1, 2... steps of clean play from the same start. It needs copies."""

    @abstractmethod
    def start(self, games: Sequence[int]) -> list[Trajectory]:
        """For training: new episodes in place of all earlier ones, on seeds that nothing is scored on.

        Equal numbers start the same game.
        """


class EpisodeAttack(AnyAttack, ABC):
    """Chooses how each episode goes on, from the continuations that a Simulator plays for it."""

    needs_copies: bool = False
    """Whether it continues a trajectory more than once, to compare futures."""
    _episodes_at_once: int | None = None  # if fewer than a batch, so that finished episodes are saved sooner

    @abstractmethod
    def advance(self, trajectories: Sequence[Trajectory], simulator: Simulator) -> Sequence[Trajectory]:
        """For each unfinished episode, the continuation to follow. It is called until all have ended."""

    def _with_more_effort(self) -> "EpisodeAttack | None":
        """The attack that a few episodes are also played under, to see whether this one has converged."""
        return None

    def train(self, simulator: Simulator) -> Iterator[Mapping[str, Tensor]]:
        """Optional: learn against one agent at one eps, before it is scored.

        Yield all that is learnt, now and then. It is stored with the run, and a resumed run finds the latest
        in `simulator.learned`.
        """
        return iter(())


def has_training(attack: EpisodeAttack) -> bool:
    return type(attack).train is not EpisodeAttack.train
