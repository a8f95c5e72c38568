"""The names that result files use."""

from typing import NamedTuple

from robustbench_rl.specs.catalogue import ATTACKS, LINF
from robustbench_rl.specs.threats import eps_rule

CLEAN = "none"
WORST, STANDARD = "worst", "standard"
UNKNOWN = "unknown"
SEVERAL = "several"  # an attack's seed or a row's seeds, where those that it stands for differ
CERTIFICATION_RATE = "certification-rate"
GREEDY_WORST_CASE = "greedy-worst-case"
ABSOLUTE_WORST_CASE = "absolute-worst-case"
CERTIFIED_RETURN = "certified-return"
BY_BOUNDS = (CERTIFICATION_RATE, GREEDY_WORST_CASE, ABSOLUTE_WORST_CASE)
CERTIFICATES = (*BY_BOUNDS, CERTIFIED_RETURN)
NOT_MEANS = ("rate", "smoothed")  # the kinds of row whose figure is not the mean of their episodes' returns
ZERO_GRADIENTS, UNAVERAGED, IGNORES_SEED = "zero-gradients", "unaveraged", "ignores-seed"  # flags that episodes carry
NOT_CONVERGED = "not-converged"  # and so is this, under a step attack
NO_GRADIENTS = "no-gradients"  # not a doubt: it marks the episodes of a user's attack that reads only scores
TIME_LIMIT = "own-limit"  # nor this: the game's own time limit ended the episode
NO_BETTER_THAN_BLIND = "no-better-than-blind"
OF_MEANS, OF_EPISODES = "means", "episodes"  # in the column `lowest_of`
BOX_MARK = "/"  # in the column `cohort`, before the name of an agent's own box
SEPARATOR = ", "  # in the column `attacks`
DEFAULT_UNIT = "255"
UNITS = {
    DEFAULT_UNIT: "1/255 of the range",
    "raw": "the game's own units",
    "std": "each agent's own standard deviations",
    "shared": "standard deviations that all agents share",
}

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
    "eps_unit": "str",
    "game": "str",
    "blind_return": "Float64",  # clean episodes only
    "action_shift": "Float64",  # certificates of box actions only
    "clipped": "Int64",  # only where a user's attack went beyond eps
    "threat": "str",
    "chance": "boolean",  # clean and attacked episodes only
    "probe_return": "Float64",  # a few episodes of beam only
    "lower_bound": "Float64",  # the absolute worst case and the certified return only
    "touched": "Int64",  # only where the threat rations steps or length
    "smooth": "Float64",  # the certified return only
}
# What a file without the column is taken to hold.
EPISODE_DEFAULTS = {
    **dict.fromkeys(("certified", "complete", "random_return", "blind_return", "action_shift", "clipped"), ""),
    **dict.fromkeys(("chance", "probe_return", "lower_bound", "touched", "smooth"), ""),
    "flags": "",
    "trace": UNKNOWN,
    "protocol": UNKNOWN,
    "game": UNKNOWN,
    "eps_unit": DEFAULT_UNIT,
    "threat": LINF,
}
LEADERBOARD_COLUMNS = (
    "env", "model", "attack", "eps", "episodes", "distinct", "mean", "sem", "ci_low", "ci_high", "flip_rate",
    "rank", "protocol", "kind", "truncated", "certified_rate", "strongest", "iqm", "kept", "auc", "rank_low",
    "rank_high", "flags", "eps_unit", "blind", "action_shift", "cut_off", "strongest_eps", "attacks", "cohort",
    "clipped_rate", "eps_reached", "threat", "lowest_of", "lower_bound", "touched_rate", "breaking_eps", "aids",
    "seeds",
)  # fmt: skip


class Cell(NamedTuple):
    """What one leaderboard row is about."""

    env: str
    model: str
    attack: str
    eps: float
    threat: str = LINF


CELL = list(Cell._fields)
ROW = [*CELL, "protocol"]  # what tells leaderboard rows apart when folders are merged
PEERS = ["env", "attack", "eps", "protocol", "threat", "cohort", "seeds"]  # equal for rows that are ranked together
PLAYER = ["env", "model", "protocol", "threat"]


def attack_in_words(attack: str, attacks: str) -> str:
    """An attack's name in a table. `worst` lists its attacks, unless one of them goes after the return."""
    on_return = [name for name, entry in ATTACKS.items() if entry.on_return]
    names = [name for name in attacks.split(SEPARATOR) if name]
    if attack != WORST or not names or any(name.split(":")[0] in on_return for name in names):
        return attack
    return f"{WORST} of {attacks}"


def unit_in_words(threat: str, eps_unit: str) -> str:
    """What eps counts. It is empty under a user's threat."""
    return UNITS[eps_unit] if (unit := eps_rule(threat).unit) is None else unit


def without_box(cohort: str) -> str:
    return cohort.partition(BOX_MARK)[0]


def model_key(model: str, env_id: str) -> str:
    return f"{model} on {env_id}"


class Subject(NamedTuple):
    """What a fingerprint is of: a game, a model on it, an attack, an attack on a model, or a threat."""

    env: str = ""
    model: str = ""
    attack: str = ""
    threat: str = ""

    def covers(self, cell: Cell) -> bool:
        return all(name in ("", getattr(cell, key)) for key, name in self._asdict().items())

    def __str__(self) -> str:
        if self.attack or self.threat:
            return f"the attack {self.attack}" if self.attack else f"the threat {self.threat}"
        return model_key(self.model, self.env) if self.model else f"the game {self.env}"


class Inapplicable(NamedTuple):
    """An attack or certificate that was asked of a model which cannot have it."""

    env: str
    model: str
    attack: str
    reason: str
    threat: str = LINF

    @property
    def message(self) -> str:
        return f"{self.attack} is not applicable to {self.model}: {self.reason}"


# The keys in a leaderboard's attrs for the cells that have no rows, and for remarks on the whole.
INAPPLICABLE, REMARKS = "inapplicable", "remarks"
FAILURES = "failures"  # likewise, for the runs of a study that failed
# The keys in a leaderboard's attrs for the rows of groups.csv, scores.csv and pairs.csv.
GROUPS, SCORES, PAIRS = "groups", "scores", "pairs"
