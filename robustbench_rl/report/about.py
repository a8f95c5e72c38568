"""Where each model of a leaderboard came from, and the command that repeats each row."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from pydantic import ConfigDict, Field

from robustbench_rl.results.schema import (
    CERTIFICATES,
    CLEAN,
    OF_EPISODES,
    PLAYER,
    SEPARATOR,
    SEVERAL,
    WORST,
    Cell,
    model_key,
)
from robustbench_rl.results.sources import Provenance, row_key
from robustbench_rl.results.standings import Row
from robustbench_rl.schema import Record
from robustbench_rl.specs.cards import Card, read_card, zoo_cards
from robustbench_rl.specs.catalogue import ATTACKS, THREATS
from robustbench_rl.specs.command_lines import command_line
from robustbench_rl.specs.threats import as_flags, name_of, typed_size

_WAY_TO_ACT = re.compile(r":(search|simulations|quantiles|actions|smooth)=([\w.+-]+)")
_USUAL = {"seed": 0, "start_level": 100_000, "actions": "greedy"}
_RULES = ("seed", "start_level", "max_steps", "actions", "whole_pixels", "eps_unit", "score")


class About(Record):
    model_config = ConfigDict(extra="ignore")

    method: str | None = None
    credit: str | None = None
    caveat: str | None = None
    eps_scale_of: str | None = None
    """The model whose deviations were shared, on a game without a table of them."""
    flags: dict[str, Any] = Field(default_factory=dict)
    """What loads it. Empty for an object that was passed in Python."""


@cache
def _zoo() -> dict[str, tuple[str, Card]]:
    """Each model's name and card, by the hash of its weights."""
    cards = {name: read_card(path) for name, path in zoo_cards().items()}
    return {card.sha256: (name, card) for name, card in cards.items()}


class Origins:
    def __init__(self, provenance: Provenance, rows: Iterable[Row] = ()) -> None:
        self._provenance, self._played = provenance, defaultdict[tuple[str, ...], set[float]](set)
        for row in rows:
            if row["attack"] == WORST:
                self._played[tuple(row[key] for key in PLAYER)].add(row["eps"])
        self._users_attacks = {entry.get("attack") for entry in provenance.fingerprints}
        self._known: dict[str, About] = {}

    def about(self, model: str, env: str) -> About:
        """What is known of a model. For one of the zoo, today's card is used, since it may have gained a caveat."""
        if (key := model_key(model, env)) not in self._known:
            found = About.parse(self._provenance.about.get(key, {}), f"What the results say of {model}")
            if in_zoo := self._in_zoo(model, env):
                name, card = in_zoo
                found = About(
                    method=card.description or None,
                    credit=card.download.credit if card.download else "Trained with robustbench-rl",
                    caveat=card.caveat,
                    eps_scale_of=found.eps_scale_of,
                    flags=(found.flags or ({} if env == card.env.id else {"env": env})) | {"model": name},
                )
            self._known[key] = found
        return self._known[key]

    def _in_zoo(self, model: str, env: str) -> tuple[str, Card] | None:
        return _zoo().get(str(self._provenance.models.get(model_key(model, env), {}).get("weights")))

    def card(self, model: str, env: str) -> Card | None:
        """The zoo's card for these very weights, whatever the results call them."""
        return in_zoo[1] if (in_zoo := self._in_zoo(model, env)) else None

    def command(self, row: Row) -> str | None:
        """The command that repeats a row, or None if the results do not say how to load its model and attack."""
        attack, eps = (row["strongest"], row["strongest_eps"]) if row["strongest"] else (row["attack"], row["eps"])
        attacks, grid = self._all_that_count(row) if row["lowest_of"] == OF_EPISODES else ([attack], [eps])
        about, rules = self.about(row["model"], row["env"]), self._provenance.protocols.get(row["protocol"])
        if (
            not about.flags
            or rules is None
            or self._users_attacks & set(attacks)
            or name_of(row["threat"]) not in THREATS
        ):
            return None
        loading = about.flags | ({"eps_scale": about.eps_scale_of} if about.eps_scale_of else {})
        definition, (family, _, bounds) = self._provenance.attacks.get(attack, {}), attack.partition(":")
        flags = loading | dict(_WAY_TO_ACT.findall(row["model"]))
        rest = (
            ({} if attack == CLEAN else {"eps": [typed_size(each, row["threat"], row["eps_unit"]) for each in grid]})
            | {"episodes": row["episodes"]}
            | _rules(rules)
        )
        if family in CERTIFICATES:
            flags.pop("actions", None)
            how = {"figure": family, "bounds": bounds or None} | {
                key: definition.get(key) for key in ("budget", "least_return")
            }
            return command_line(["certify"], flags | how | rest | as_flags(row["threat"]))
        precision = self._precision(row, attacks, grid)
        if (attack_seed := definition.get("attack_seed")) == SEVERAL:
            return None
        how = {"precision": precision, "attack_seed": attack_seed} | as_flags(row["threat"])
        line = command_line(["evaluate"], flags | {"attack": attacks} | rest | how)
        return line.removeprefix("robustbench-rl ")

    def _precision(self, row: Row, attacks: list[str], grid: list[float]) -> str | None:
        """That of the searches with gradients. Where they differ, `auto` chose them, and is left to do so again."""
        searches = [name for name in attacks if not getattr(ATTACKS.get(name.split(":")[0]), "black_box", False)]
        cells = (Cell(row["env"], row["model"], name, eps, row["threat"]) for name in searches for eps in grid)
        used = {self._provenance.precisions.get(row_key(cell, row["protocol"])) for cell in cells} - {None}
        used = used or {self._provenance.attacks.get(name, {}).get("precision") for name in searches}
        return used.pop() if used in ({"fp32"}, {"bf16"}) else None

    def download(self, model: str, env: str) -> str | None:
        """Where a model of the zoo was published. No address is ever taken from the results themselves."""
        card = self.card(model, env)
        return card.download.url if card and card.download else None

    def _all_that_count(self, row: Row) -> tuple[list[str], list[float]]:
        """The attacks and eps values of a row that takes each episode's lowest return."""
        played = self._played[tuple(row[key] for key in PLAYER)] if row["attack"] == WORST else set()
        grid = sorted({row["eps"], *(eps for eps in played if eps < row["eps"])})
        return row["attacks"].split(SEPARATOR), grid


def _rules(rules: Mapping[str, Any]) -> dict[str, Any]:
    return {key: rules[key] for key in _RULES if key in rules and rules[key] != _USUAL.get(key)}
