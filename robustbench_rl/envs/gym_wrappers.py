"""What a user's wrappers do to a game that bears on its return: its rewards, its lives and running statistics."""

import re
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

GymEnv = gymnasium.Env[Any, Any]

_PLAIN = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Monitor", "RecordEpisodeStatistics"}
_STATISTIC = re.compile(r"mean|rms|var|std|stat(s|istic)|norm|scal|filter", re.IGNORECASE)
_OF_REWARDS = re.compile(r"re(t|w)", re.IGNORECASE)


def wrappers_of(env: GymEnv) -> Iterator[Any]:
    """The game's wrappers, from the outermost inwards."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def names_of_wrappers(env: GymEnv) -> list[str]:
    """The names of those wrappers that may change observations or rewards."""
    return [
        name for each in wrappers_of(env) if (name := type(each).__name__) not in {*_PLAIN, RewardRecorder.__name__}
    ]


class RewardRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Lies beneath every other wrapper, and notes what the game itself gives."""

    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        self.earned, self.is_over = 0.0, False

    @classmethod
    def beneath(cls, env: GymEnv) -> "RewardRecorder | None":
        """Insert a recorder beneath all the wrappers, and return it. None if no wrapper could change a reward."""
        if not names_of_wrappers(env):
            return None
        *others, innermost = wrappers_of(env)
        for wrapper in (*others, innermost):
            if vars(wrapper).get("terminal_on_life_loss"):  # Gymnasium's AtariPreprocessing
                wrapper.terminal_on_life_loss = False
        if not isinstance(innermost, cls):  # a factory may give the same game again
            innermost.env = cls(innermost.env)
            return innermost.env
        return innermost

    def __getattr__(self, name: str) -> Any:
        """A wrapper may reach for the game's attributes through its `env`."""
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **options: Any) -> Any:
        self.is_over = False
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        answer = self.env.step(action)
        self.earned += float(np.asarray(answer[1]).item())
        self.is_over = any(answer[2:4])
        return answer

    def collect(self) -> float:
        """All that was earned since the last call. A wrapper may take several steps for each of its own."""
        earned, self.earned = self.earned, 0.0
        return earned


def life_wrappers(env: GymEnv) -> list[Any]:
    """The wrappers that end an episode at each lost life, and go on with the same game at the next reset."""
    return [each for each in wrappers_of(env) if hasattr(each, "was_real_done")]


def observation_statistics(env: GymEnv) -> dict[str, bytes]:
    """By the name of a wrapper, the numbers in it that look like statistics of observations."""
    found: dict[str, bytes] = {}
    for wrapper in wrappers_of(env):
        for name, value in vars(wrapper).items():
            if _STATISTIC.search(name) and not _OF_REWARDS.search(name):
                parts = vars(value).values() if hasattr(value, "__dict__") else [value]
                numbers = b"".join(np.asarray(part).tobytes() for part in parts if isinstance(part, float | np.ndarray))
                found[type(wrapper).__name__] = found.get(type(wrapper).__name__, b"") + numbers
    return found
