"""The leaderboard as one HTML page that needs nothing else, and that explains each of its words."""

import base64
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from robustbench_rl.eps import format_eps
from robustbench_rl.report.about import Origins
from robustbench_rl.report.claims import CLAIMED, CLAIMED_CLEAN, THEIR_ADVERSARY
from robustbench_rl.report.formats import TEXT_COLUMNS, Figure, Table, interval, number, with_eps_reached
from robustbench_rl.report.panels import Panel
from robustbench_rl.report.paper_tables import AIDS
from robustbench_rl.report.tables import (
    ALL_TIED,
    OTHER_BOXES,
    TRUE_WORST,
    UNRANKED,
    Game,
    doubts,
    overview,
    with_standing,
)
from robustbench_rl.report.threat_tables import BREAKS_AT
from robustbench_rl.results.checks import FLAGS
from robustbench_rl.results.schema import attack_in_words
from robustbench_rl.results.sources import Provenance
from robustbench_rl.results.standings import Row
from robustbench_rl.specs.catalogue import ATTACKS, THREATS

_DETAILS = [
    "model", "attack", "eps", "episodes", "distinct", "mean", "95% interval", "IQM", "kept", "AUC", "flip rate", "rank",
    "strongest", "flags", "command",
]  # fmt: skip
_COLUMNS = {
    "rank": "The place among agents that met the same attacks on the same seeds. A range means that their 95% "
    "intervals overlap, so any place in it is possible.",
    "clean": "The mean return without an attack, ± its standard error. The return is the game's score for an episode.",
    "worst": "The mean of each episode's lowest return under any attack that was run at this eps or below, ± its "
    "standard error. Where the game or the agent draws at random, it is the lowest mean of those attacks. A stronger "
    "attack may score lower.",
    UNRANKED: "The same as worst. Some agents met attacks that others did not, so it ranks none of them.",
    CLAIMED_CLEAN: "The return without an attack that the agent's authors report.",
    CLAIMED: "The return that the agent's authors report under their strongest attack, at this eps.",
    THEIR_ADVERSARY: "The return that we measure under the adversary that the authors trained against this agent.",
    TRUE_WORST: "Where the lowest return that any attack can reach lies: from what bounds prove to what attacks found.",
    "blind": "The mean return of the best player that ignores the game: random actions, or one action held throughout. "
    "An agent at or below it has lost all its skill.",
    "certificate": "What bounds on the network prove about every attack within eps. A bound is a return that no "
    "attack can lower on these episodes. A percentage is the share of steps at which none can change the action. "
    "An estimate proves nothing.",
    "eps": "The most that the attacker may change each number that the agent sees, at every step. "
    "On pixels, which run from 0 to 255, eps 10 is 10 levels of brightness. "
    "Under another threat, the notes say what it limits.",
    "episodes": "How many were played. Several numbers are those of the line's figures, from left to right.",
    "distinct": "How many different games those episodes were. Some games have few starts.",
    "mean": "The mean return ± its standard error. For a certification rate, the certified share of steps.",
    "95% interval": "Where the mean of endless episodes probably lies. It allows for a rare failure that these "
    "episodes did not meet. For a group it also covers the differences between training seeds.",
    "eps reached": "The agent's training fell short, and ended at this eps. Its card says why.",
    "IQM": "The interquartile mean: that of the middle half of the returns, or of a group's runs.",
    "kept": "The share that remains of the clean return's lead over a random player.",
    "AUC": "The mean return over all eps from 0 to this one, under this attack.",
    "flip rate": "The share of steps at which the attack changed the action. A box action counts as changed once an "
    "entry has moved by a twentieth of its range.",
    "strongest": "The attack that gave the lowest mean.",
    "flags": "Automatic reasons to doubt a figure. Select one to see its meaning.",
    "threat": "What the attacker may do. Select one to see its meaning.",
    BREAKS_AT: "The least eps at which the agent loses half its lead over blind play, under the attacks that were run.",
    "eps in": "What eps counts under this threat.",
    "return there": "The worst return at that eps, or at the highest that was tried if the agent did not break.",
    "method": "A way to train. Its figures are means over several training runs, with their 95% interval.",
    AIDS: "Which of the anchor, the pacing and the guard were on. They steady training, and are no paper's.",
    "group": "Several training runs of one method.",
    "runs": "How many training runs the figure rests on. Across games, the fewest on any game.",
    "score": "The mean over the games of the return, scaled so that blind play is 0 and the best clean return on this "
    "page is 1.",
}
_ROWS = {
    "none": "No attack.",
    "standard": "The benchmark's own figure: as worst, under its strongest attacks, which go after the return.",
    "bcl": "The lowest mean of the four attacks in the BCL paper (Wu and Vorobeychik, 2022).",
    "certification-rate": "The share of clean steps at which no attack can change the action.",
    "greedy-worst-case": "The return when the lowest rated action that bounds allow is taken at each step.",
    "absolute-worst-case": "The lowest return over all the sequences of actions that bounds allow.",
    "certified-return": "With 95% confidence, no attack of that total length lowers a smoothed agent's "
    "expected return below it.",
}
_ADVERSARY = "An adversary that the agent's authors trained against it."

_FLAGS = {flag: text[0].upper() + text[1:] for flag, text in FLAGS.items()}


class Summaries(NamedTuple):
    """The tables that are not of one game's standings."""

    opening: list[Table]
    later: list[Table]  # after the games under the benchmark's own threat


def as_html(
    games: Sequence[Game],
    attack_tables: Sequence[Table],
    summaries: Summaries,
    notes: Iterable[str],
    plots: Mapping[str, Sequence[tuple[Panel, bytes]]],
    unplotted: Mapping[str, int],
    provenance: Provenance,
    origins: Origins,
) -> str:
    meanings, used = terms(), set[str]()
    term_ids = {term: f"term-{at}" for at, term in enumerate(meanings)}

    def explained(text: str, label: str | None = None) -> Markup:
        """A button that shows the term's meaning, if `text` is or begins with one."""
        if (term := term_in(text, meanings)) is None:
            return escape("" if label else text)
        used.add(term)
        named = Markup(' aria-label="What {} means"').format(text) if label else ""
        return Markup('<button class="term" popovertarget="{}"{}>{}</button>').format(
            term_ids[term], named, label or text
        )

    def cell(text: str, column: str) -> str:
        """One cell's HTML. It is made here, since the template is too slow for a million cells."""
        if column not in TEXT_COLUMNS:
            shown = str(escape(text)).replace("± ", "±&nbsp;")
            shown = f"<b>{shown}</b>" if getattr(text, "best", False) else shown
            value = getattr(text, "value", float("nan"))
            return f'<td data-value="{value:.10g}">{shown}</td>' if value == value else f"<td>{shown}</td>"
        if column == "flags":
            return f'<td class="text flags">{" ".join(map(explained, text.split()))}</td>'
        if column == "command" and text:
            return f'<td class="text"><code>{escape(text)}</code></td>'
        return (
            f'<td class="text">{explained(text) if column in ("attack", "strongest", "threat") else escape(text)}</td>'
        )

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("page.html").render(
        games=list(zip(games, attack_tables, strict=True)),
        summaries=summaries,
        notes=notes,
        provenance=provenance,
        origins=origins,
        plots={title: [(panel, base64.b64encode(svg).decode()) for panel, svg in own] for title, own in plots.items()},
        unplotted=unplotted,
        overview=overview,
        details=lambda game: with_eps_reached(
            Table(game.title, _DETAILS, [_details(row, origins) for row in with_standing(game.rows)]),
            [row["eps_reached"] for row in game.rows],
        ),
        explained=explained,
        cells=lambda line, header: Markup("".join(map(cell, line, header))),
        terms_used=lambda: [(term_ids[term], term, meanings[term]) for term in meanings if term in used],
        text_columns=TEXT_COLUMNS,
        all_tied=ALL_TIED,
        other_boxes=OTHER_BOXES,
        format_eps=format_eps,
    )


def _details(row: Row, origins: Origins) -> list[str]:
    strongest = row["strongest"]
    if strongest and row["strongest_eps"] != row["eps"]:
        strongest += f" at {format_eps(row['strongest_eps'])}"
    return [
        row["model"], attack_in_words(row["attack"], row["attacks"]), Figure(format_eps(row["eps"]), row["eps"]),
        number(row["episodes"], "d"),
        number(row["distinct"], ".0f"), *_statistics(row), number(row["flip_rate"], ".1%"), row["shown_rank"],
        strongest, " ".join(doubts(row)), origins.command(row) or "",
    ]  # fmt: skip


def _statistics(row: Row) -> list[str]:
    """A certified share was counted in clean play, whose returns would pass for its own."""
    if row["kind"] == "rate":
        return [row["figure"], *[Figure("-")] * 4]
    return [row["figure"], interval(row), number(row["iqm"]), number(row["kept"], ".0%"), number(row["auc"])]


def terms() -> dict[str, str]:
    """The meaning of each heading, attack and flag."""
    attacks = {name: entry.help for name, entry in (ATTACKS | THREATS).items()}
    return _COLUMNS | _ROWS | attacks | {"adversary": _ADVERSARY} | _FLAGS


def term_in(text: str, known: Container[str]) -> str | None:
    """The term that explains a heading, an attack or a flag."""
    if text.endswith("-adversary"):
        return "adversary"
    return next((term for term in (text, text.split(":")[0], text.split(" ")[0]) if term in known), None)
