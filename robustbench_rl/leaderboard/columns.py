"""The names that result files use."""

from typing import NamedTuple

CLEAN = "none"
WORST = "worst"
CERTIFICATION_RATE = "certification-rate"
GREEDY_WORST_CASE = "greedy-worst-case"
ABSOLUTE_WORST_CASE = "absolute-worst-case"
CERTIFICATES = (CERTIFICATION_RATE, GREEDY_WORST_CASE, ABSOLUTE_WORST_CASE)

EPISODE_COLUMNS = {
    "model": "str",
    "env": "str",
    "attack": "str",
    "eps": "float64",
    "episode": "int64",
    "seed": "int64",
    "return": "float64",
    "length": "int64",
    "truncated": "bool",
    "flips": "int64",
    "certified": "Int64",  # certificates only
    "complete": "boolean",  # the absolute worst case only
    "trace": "str",
    "protocol": "str",
}
LEADERBOARD_COLUMNS = (
    "env", "model", "attack", "eps", "episodes", "distinct", "mean", "sem", "ci_low", "ci_high", "flip_rate",
    "rank", "protocol", "kind", "truncated", "certified_rate", "strongest",
)  # fmt: skip


class Cell(NamedTuple):
    """What one leaderboard row is about."""

    env: str
    model: str
    attack: str
    eps: float


CELL = list(Cell._fields)


class Inapplicable(NamedTuple):
    """An attack or certificate that was asked of a model which cannot have it."""

    env: str
    model: str
    attack: str
    reason: str

    @property
    def message(self) -> str:
        return f"{self.attack} is not applicable to {self.model}: {self.reason}"
