"""The names that result files use."""

from typing import NamedTuple

CLEAN = "none"
WORST = "worst"
UNKNOWN = "unknown"
CERTIFICATION_RATE = "certification-rate"
GREEDY_WORST_CASE = "greedy-worst-case"
ABSOLUTE_WORST_CASE = "absolute-worst-case"
CERTIFICATES = (CERTIFICATION_RATE, GREEDY_WORST_CASE, ABSOLUTE_WORST_CASE)
ZERO_GRADIENTS, UNAVERAGED = "zero-gradients", "unaveraged"  # the flags that episode rows carry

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
    "random_return": "Float64",  # the first clean episodes only
    "flags": "str",  # separated by spaces
    "trace": "str",
    "protocol": "str",
}
# What a file without the column is taken to hold.
EPISODE_DEFAULTS = dict.fromkeys(("certified", "complete", "random_return", "flags"), "") | {
    "trace": UNKNOWN,
    "protocol": UNKNOWN,
}
LEADERBOARD_COLUMNS = (
    "env", "model", "attack", "eps", "episodes", "distinct", "mean", "sem", "ci_low", "ci_high", "flip_rate",
    "rank", "protocol", "kind", "truncated", "certified_rate", "strongest", "iqm", "kept", "auc", "rank_low",
    "rank_high", "flags",
)  # fmt: skip


class Cell(NamedTuple):
    """What one leaderboard row is about."""

    env: str
    model: str
    attack: str
    eps: float


CELL = list(Cell._fields)
ROW = [*CELL, "protocol"]  # what tells leaderboard rows apart when folders are merged
PLAYER = ["env", "model", "protocol"]


class Inapplicable(NamedTuple):
    """An attack or certificate that was asked of a model which cannot have it."""

    env: str
    model: str
    attack: str
    reason: str

    @property
    def message(self) -> str:
        return f"{self.attack} is not applicable to {self.model}: {self.reason}"
