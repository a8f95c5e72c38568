"""One line for each agent of a game, in sections whose agents met the same attacks on the same seeds."""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.results.schema import (
    CERTIFICATES,
    CLEAN,
    DEFAULT_UNIT,
    SEPARATOR,
    SEVERAL,
    STANDARD,
    UNITS,
    WORST,
    unit_in_words,
    without_box,
)
from robustbench_rl.specs.attacks import suites
from robustbench_rl.specs.catalogue import LINF

Row = dict[str, Any]
Met = dict[str, list[float]]  # the eps values of each attack

_MOST_NAMED = 6  # eps values in a sentence


class Agent(NamedTuple):
    name: str
    clean: Row | None
    worst: Row | None  # the row that ranks it: `worst`, or else `standard`
    certificate: Row | None
    unranked: Row | None = None  # `worst`, where `standard` ranks it


class Section(NamedTuple):
    """Agents that met the same attacks, best first. If their boxes differ, they go by name, without ranks."""

    eps: float
    met: Met
    agents: list[Agent]
    why_apart: str = ""

    @property
    def heading(self) -> str:
        return f"at eps {format_eps(self.eps)}, under {listed(self.met, self.eps)}" if self.met else "not attacked"

    @property
    def in_one_box(self) -> bool:
        return len({agent.worst["cohort"] for agent in self.agents if agent.worst}) <= 1

    @property
    def all_tied(self) -> bool:
        """Whether every interval overlaps every other."""
        rows = [agent.worst for agent in self.agents if agent.worst]
        return (
            len(rows) > 1
            and self.in_one_box
            and all((row["rank_low"], row["rank_high"]) == (1, len(rows)) for row in rows)
        )


def games(leaderboard: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows that share a game, a threat and a protocol, under a title."""
    plain = pd.DataFrame(leaderboard)  # without attrs, which pandas would copy for every group
    protocols = plain.groupby(["env", "threat", "eps_unit"])["protocol"].nunique()
    for (env, threat, protocol), rows in plain.groupby(["env", "threat", "protocol"]):
        eps_unit = rows["eps_unit"].iloc[0]
        title, unit = under_threat(str(env), str(threat)), unit_in_words(str(threat), eps_unit)
        unit_tells_apart = threat == LINF and protocols[env, threat, eps_unit] == 1
        title += f", protocol {protocol}" if protocols[env, threat].sum() > 1 and not unit_tells_apart else ""
        yield title if unit in ("", UNITS[DEFAULT_UNIT]) else f"{title}, eps in {unit}", rows


def under_threat(title: str, threat: str) -> str:
    return title if threat == LINF else f"{title}, under the threat {threat}"


def sections(rows: list[Row]) -> list[Section]:
    """The sections of one game's rows. Those that met more attacks come first; the others say why they are apart."""
    by_model = defaultdict[str, list[Row]](list)
    for row in rows:
        by_model[row["model"]].append(row)
    found = []
    for worst in _cohorts(by_model):
        order = "rank" if len({row["cohort"] for row in worst}) == 1 else "model"
        eps, ranked = worst[0]["eps"], sorted(worst, key=itemgetter(order))
        agents = [_agent(by_model[row["model"]], row) for row in ranked]
        found.append(Section(eps, _met(by_model[worst[0]["model"]], worst[0]), agents))
    found.sort(key=lambda section: (-len(section.met), -len(section.agents), -section.eps))

    placed = {agent.name for section in found for agent in section.agents}
    if rest := [_agent(own, None) for name, own in by_model.items() if name not in placed]:
        found.append(Section(0, {}, sorted(rest, key=lambda agent: -agent.clean["mean"] if agent.clean else 0)))
    return [found[0], *(section._replace(why_apart=_why_apart(section, found[0])) for section in found[1:])]


def _cohorts(by_model: dict[str, list[Row]]) -> Iterator[list[Row]]:
    """Rows of `worst` or of `standard` that can be ranked together, with each agent once.

    First come those of the most agents, then those whose attacks all had the same seeds, then those of the most
    attacks at that very eps, then of the highest eps. `standard` serves where further attacks set agents apart.
    """
    cohorts, attacks_at = defaultdict[tuple[Any, ...], list[Row]](list), defaultdict[tuple[str, float], int](int)
    for row in (row for own in by_model.values() for row in own):
        if row["attack"] in (WORST, STANDARD):
            cohorts[row["attack"], row["eps"], without_box(row["cohort"]), row["seeds"]].append(row)
        elif is_single_attack(row["attack"]):
            attacks_at[row["model"], row["eps"]] += 1

    def preference(own: list[Row]) -> tuple[float, ...]:
        first = own[0]
        on_same_seeds, attacks = not first["seeds"].startswith(SEVERAL), attacks_at[first["model"], first["eps"]]
        return len(own), on_same_seeds, attacks, first["eps"], first["attack"] == WORST

    left = list(cohorts.values())
    while left:
        yield (chosen := max(left, key=preference))
        taken = {row["model"] for row in chosen}
        left = [rest for own in left if (rest := [row for row in own if row["model"] not in taken])]


def is_single_attack(name: str) -> bool:
    """Whether a row of this name was played under an attack, and does not sum up others."""
    return name not in (CLEAN, WORST, *suites()) and name.split(":")[0] not in CERTIFICATES


def _met(own: list[Row], summary: Row) -> Met:
    """The attacks that count in a row of `worst` or `standard`."""
    if summary["attack"] == STANDARD:
        return {name: [summary["eps"]] for name in summary["attacks"].split(SEPARATOR)}
    met = defaultdict[str, list[float]](list)
    for row in own:
        if is_single_attack(row["attack"]) and row["eps"] <= summary["eps"]:
            met[row["attack"]].append(row["eps"])
    return dict(sorted(met.items()))


def _agent(own: list[Row], worst: Row | None) -> Agent:
    """An agent's line. It shows a bound before a rate before an estimate, at the least eps that covers `worst`."""
    certificates = [row for row in own if row["attack"].split(":")[0] in CERTIFICATES]
    eps = worst["eps"] if worst else float("inf")

    def preference(row: Row) -> tuple[int, bool, float]:
        kind = "bound" if pd.notna(row["lower_bound"]) else row["kind"]
        return ("bound", "rate", "estimate").index(kind), row["eps"] < eps, abs(row["eps"] - min(eps, 1e9))

    clean = next((row for row in own if row["attack"] == CLEAN), None)
    unranked = next((row for row in own if (row["attack"], row["eps"]) == (WORST, eps) and row is not worst), None)
    return Agent(own[0]["model"], clean, worst, min(certificates, key=preference, default=None), unranked)


def _why_apart(section: Section, first: Section) -> str:
    if not section.met:
        return "no attack was run"
    reasons = []
    for verb, one, other in (
        ("not attacked with", first.met, section.met),
        ("also attacked with", section.met, first.met),
    ):
        extra = {name: [eps for eps in grid if eps not in other.get(name, ())] for name, grid in one.items()}
        if extra := {name: grid for name, grid in extra.items() if grid}:
            reasons.append(f"{verb} {listed(extra)}")
    own, usual = section.agents[0].worst, first.agents[0].worst
    if own and usual and own["seeds"] != usual["seeds"] and not reasons:
        reasons.append("attacked on other episodes")
    return "; ".join(reasons)


def listed(met: Met, usual_eps: float | None = None) -> str:
    """Attacks and their eps values in words, such as `lookahead and square at 10; pgd at 5 and 10`."""
    by_grid = defaultdict[tuple[float, ...], list[str]](list)
    for name, grid in met.items():
        by_grid[tuple(grid)].append(name)
    if list(by_grid) == [(usual_eps,)]:
        return _in_words(list(met))
    return "; ".join(f"{_in_words(names)} at {_grid_in_words(grid)}" for grid, names in by_grid.items())


def _grid_in_words(grid: tuple[float, ...]) -> str:
    if len(grid) > _MOST_NAMED:
        return f"{len(grid)} values from {format_eps(grid[0])} to {format_eps(grid[-1])}"
    return _in_words([format_eps(eps) for eps in grid])


def _in_words(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
