"""What the authors of published agents report, beside what we measure in the same box."""

from collections import defaultdict
from collections.abc import Sequence

from robustbench_rl.eps import format_eps
from robustbench_rl.report.about import Origins
from robustbench_rl.report.formats import Figure, Table, figure_of, number
from robustbench_rl.report.tables import Game
from robustbench_rl.results.schema import CLEAN, DEFAULT_UNIT, STANDARD
from robustbench_rl.results.standings import Row
from robustbench_rl.specs.cards import Card
from robustbench_rl.specs.catalogue import LINF

CLAIMED_CLEAN, CLAIMED, THEIR_ADVERSARY = "claimed clean", "claimed under attack", "their adversary"
CLAIMS_NOTE = (
    f"{CLAIMED}: the return that the agent's authors report under their strongest attack. "
    "The figures beside it are ours, at their eps and in their own box, so agents are not ranked there."
)
_HEADER = ["model", "eps", CLAIMED, STANDARD, THEIR_ADVERSARY, CLAIMED_CLEAN, "clean"]


def claims_tables(games: Sequence[Game], origins: Origins) -> list[Table]:
    """One table of the zoo's agents that were played as their authors played them, or none if there are no such."""
    body = []
    for game in games:
        by_model, first = defaultdict[str, list[Row]](list), game.rows[0]
        for row in game.rows:
            by_model[row["model"]].append(row)
        for model, own in by_model.items():
            card = origins.card(model, first["env"])
            as_published = card and (card.env.id, card.env.eps_unit or DEFAULT_UNIT, LINF)
            if card and as_published == (first["env"], first["eps_unit"], first["threat"]):
                body += _lines(model, card, own)
    return [Table("What papers claim, and what we measure", _HEADER, sorted(body))] if body else []


def _lines(model: str, card: Card, rows: Sequence[Row]) -> list[list[str]]:
    if not (card.published and card.published.attacked is not None and card.eps):
        return []
    eps = card.eps[0]
    found = {row["attack"]: figure_of(row) for row in rows if row["eps"] in (0, eps)}
    adversary = next((found[name] for name in found if name.endswith("-adversary")), None)
    if not (adversary or STANDARD in found):
        return []
    claimed, claimed_clean = (number(value, "g") for value in (card.published.attacked, card.published.clean))
    figures = claimed, found.get(STANDARD), adversary, claimed_clean, found.get(CLEAN)
    return [[model, Figure(format_eps(eps), eps), *(figure or Figure("-") for figure in figures)]]
