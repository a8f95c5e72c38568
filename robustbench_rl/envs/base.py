"""What every environment offers, and the description from which one is made."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, InstanceOf, PositiveFloat

from robustbench_rl.envs.encoding import Encoding, Normaliser, RawForm
from robustbench_rl.envs.names import is_factory_id
from robustbench_rl.errors import UnsupportedError
from robustbench_rl.schema import Record
from robustbench_rl.spaces.base import Action, ActionSpace
from robustbench_rl.spaces.discrete import Discrete

# Channels first; uint8 for 0..255, or float32, which is 0..1 unless eps has another unit.
Observation = NDArray[np.uint8] | NDArray[np.float32]
Preprocessing = Literal["bcl", "v1", "standard", "pfrl", "sb3", "cleanrl"]
FrameCount = Annotated[int, Field(ge=1, le=16)]


class Repeats(Enum):
    """What it takes for a Gymnasium game's episodes to depend on their seed alone."""

    AS_IT_IS = auto()
    WITH_PRIVATE_GENERATORS = auto()  # its own state of the global random generators
    IF_MADE_ANEW = auto()  # that, and a new instance for each episode
    NEVER = auto()


@dataclass(frozen=True)
class GameSource:
    """What makes a Gymnasium game, and what a few steps of it showed. Equal for games that play alike."""

    make: Callable[[], Any] = field(compare=False)
    repeats: Repeats
    fingerprint: dict[str, Any] = field(default_factory=dict, hash=False)
    drew_in_steps: bool = False  # whether it was seen to draw random numbers after a reset
    reshaped_by: str | None = None  # the wrappers that may give it other rewards, beyond scaling or clipping its own
    has_masks: bool = False
    found_later: dict[str, bool] = field(default_factory=dict, compare=False)  # by trials that few runs need
    has_known_rules: bool = False  # whether it is a robot that `robot_steps` was seen to step exactly
    has_old_physics: bool = False
    is_old_ant: bool = False
    observation_space: Any = field(default=None, compare=False)
    action_space: Any = field(default=None, compare=False)


class EnvSpec(Record):
    """An environment as one model sees it."""

    id: str
    preprocessing: Preprocessing | None = None
    """Atari only: how screens become observations."""
    frames: FrameCount | None = None
    """How many frames are stacked: on Atari if not as many as the preprocessing has, elsewhere as by VecFrameStack."""
    low: tuple[float, ...] | None = None
    """Gymnasium only: the values that map to 0."""
    high: tuple[float, ...] | None = None
    """Gymnasium only: the values that map to 1."""
    effects: tuple[int, ...] | None = None
    """A number for each action, equal where actions do the same thing. Without it they are found by trial."""
    actions: Annotated[int, Field(ge=1, le=18)] | None = None
    """Atari only: how many, if not the usual number. 18 is the whole joystick."""
    channels: Literal["first", "last"] | None = None
    """Gymnasium only: observations are images with their channels here, in the range of their space."""
    inputs: Literal["raw"] | None = None
    """The policy takes what the game gives, and not values in [0, 1] with their channels first."""
    normaliser: Normaliser | None = None
    """What then stands between the two."""
    eps_unit: Literal["raw", "std", "shared"] | None = None
    """If not 1/255 of the range: the game's own units, the normaliser's standard deviations, or `eps_scale`."""
    eps_scale: tuple[PositiveFloat, ...] | None = None
    """The deviations that the game's agents share. A new network's running normaliser keeps to them."""
    unclipped_actions: Literal[True] | None = None
    """Box actions reach the game even beyond its bounds, where its control cost sees them."""
    score: Literal["game", "wrapped"] | None = None
    """Gymnasium only: whose rewards count, where wrappers give other rewards than the game beneath them."""
    masks: Literal[True] | None = None
    """Gymnasium only: each observation ends with the game's action mask, which no attacker can touch."""
    time_feature: Literal[True] | None = None
    """Gymnasium only: each frame ends with the share of the time limit that is left."""
    contact_forces: Literal[False] | None = None
    """The old Ant only: its contact forces and their cost are 0, as in some releases of mujoco-py."""
    source: Annotated[InstanceOf[GameSource] | None, Field(exclude=True, repr=False)] = None

    @property
    def is_factory(self) -> bool:
        return is_factory_id(self.id)


class Step(NamedTuple):
    obs: Observation
    reward: float
    terminated: bool
    truncated: bool = False
    lost_life: bool = False


class Env(ABC):
    """One game. An episode depends on its seed and its actions, and on nothing played before."""

    actions: int  # how many there are, or how many entries a box action has
    obs_shape: tuple[int, ...]
    time_limit: int | None = None  # the steps after which the game itself ends an episode
    extra_inputs: int = 0  # the last channels of an image that each hold just one number
    typical_steps: int = 500  # only for estimating the time left
    seeds_converge: bool = False  # likewise: whether games from different seeds soon show the same frames
    shares_steps: bool = False  # whether they then have equal snapshots, and one may be played for all
    may_draw: bool = False  # whether a step may draw random numbers that `redraw` can replace
    side_by_side: int = 1  # how many games it is worth making for `step_all`, where no policy needs a batch
    stacked: int = 1  # how many frames an observation holds, one after another along its first axis
    has_physics: bool = False  # whether `change_physics` works
    action_names: tuple[str, ...] = ()
    encoding = Encoding.to_unit((0.0,), (255.0,))  # from the game's own values to those that are attacked

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec

    @cached_property
    def raw(self) -> RawForm:
        return RawForm(self.obs_shape)

    @property
    def max_steps(self) -> int:
        """The step limit of an episode, unless the user chooses another."""
        return self.time_limit or 10_000

    def unit_encoding(self) -> Encoding:
        """The encoding that maps the game's own values to [0, 1]."""
        return self.encoding

    @property
    def action_space(self) -> ActionSpace:
        return Discrete(self.actions)

    @abstractmethod
    def reset(self, seed: int) -> Observation: ...

    @abstractmethod
    def step(self, action: Action) -> Step: ...

    @staticmethod
    def step_all(envs: Sequence[Any], actions: Sequence[Action]) -> list[Step]:
        """`step` for several games of one spec, which may be quicker together."""
        return [env.step(action) for env, action in zip(envs, actions, strict=True)]

    def random_action(self, rng: np.random.Generator) -> Action:
        """A random action that the game accepts now."""
        return self.action_space.random(rng)

    def step_async(self, action: Action) -> None:  # noqa: B027  (most games are quick, and run here)
        """Promise that `step(action)` is the next call. A game that runs elsewhere starts on it at once."""

    def disable_rendering(self) -> None:  # noqa: B027  (most games draw quickly)
        """Promise never to look at an observation again. A game may then stop drawing them."""

    def redraw(self, seed: int) -> None:  # noqa: B027  (most games draw only at the reset)
        """Give the rest of the episode other random draws. The game's state stays as it is."""

    def draws_so_far(self) -> object:
        """Two answers are equal only if the game has drawn no random number between them."""
        return object() if self.may_draw else None

    def start_key(self, seed: int) -> Hashable:
        """Seeds with equal keys give the same game, so a deterministic run need play only one."""
        return seed

    def action_name(self, action: Action) -> str:
        return self.action_names[action] if self.action_names else f"action {action}"

    def upright(self, obs: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The part of an image observation to show to people: three colour channels, or the newest grey one."""
        return obs[:3] if len(obs) - self.extra_inputs == 3 else obs[-1:]

    def outline(self) -> list[tuple[float, float, float, float, float]]:
        """Strokes (x, y, x, y, half the width) that picture a game without images. The ground is at y = 0."""
        return []

    def reward_to_learn_from(self, reward: float) -> float:
        """The last step's reward for training, given its true reward. A user's wrappers may scale or shape it."""
        return reward

    def potential(self) -> float:
        """How promising the state is. Training may add its changes to the reward; evaluation never does."""
        raise UnsupportedError(f"{self.spec.id} has no potential to shape rewards with. Leave out --shaping.")

    def change_physics(self, mass: float, friction: float) -> None:
        """Multiply a robot's masses and its sliding friction by these factors, until the next reset."""
        raise UnsupportedError(f"{self.spec.id} does not run on MuJoCo.")

    def snapshot(self) -> Any:
        """The game's state, for `restore`. States that will play out alike may compare equal."""
        raise UnsupportedError(f"{self.spec.id} cannot save and restore its state.")

    def restore(self, snapshot: Any) -> None:
        raise UnsupportedError(f"{self.spec.id} cannot save and restore its state.")

    @property
    def has_few_starts(self) -> bool:
        return type(self).start_key is not Env.start_key

    @property
    def has_snapshots(self) -> bool:
        return type(self).snapshot is not Env.snapshot

    def close(self) -> None:  # noqa: B027  (most games hold nothing to release)
        """Release what the environment holds. It must not be used afterwards."""
