"""The leaderboard as one HTML page that needs nothing else."""

import base64
from collections.abc import Iterable, Mapping, Sequence

import jinja2
from markupsafe import Markup, escape

from robustbench_rl.eps import format_eps
from robustbench_rl.leaderboard.about import Origins
from robustbench_rl.leaderboard.columns import attack_in_words
from robustbench_rl.leaderboard.figures import TEXT_COLUMNS, Figure, Table, interval, number, rank_of, with_eps_reached
from robustbench_rl.leaderboard.plots import Panel
from robustbench_rl.leaderboard.sources import Provenance
from robustbench_rl.leaderboard.standings import Row
from robustbench_rl.leaderboard.tables import ALL_TIED, Game, overview
from robustbench_rl.leaderboard.terms import TERMS, term_in

_DETAILS = [
    "model", "attack", "eps", "episodes", "distinct", "mean", "95% interval", "IQM", "kept", "AUC", "flip rate", "rank",
    "strongest", "flags", "command",
]  # fmt: skip
_TERM_IDS = {term: f"term-{at}" for at, term in enumerate(TERMS)}


def as_html(
    games: Sequence[Game],
    attack_tables: Sequence[Table],
    method_tables: Sequence[Table],
    notes: Iterable[str],
    plots: Mapping[str, Sequence[tuple[Panel, bytes]]],
    provenance: Provenance,
) -> str:
    origins, used = Origins(provenance), set[str]()

    def explained(text: str, label: str | None = None) -> Markup:
        """A button that shows the term's meaning, if `text` is or begins with one."""
        if (term := term_in(text)) is None:
            return escape("" if label else text)
        used.add(term)
        named = Markup(' aria-label="What {} means"').format(text) if label else ""
        return Markup('<button class="term" popovertarget="{}"{}>{}</button>').format(
            _TERM_IDS[term], named, label or text
        )

    def cell(text: str, column: str) -> str:
        """Here and not in the template, which is too slow for a million cells."""
        if column not in TEXT_COLUMNS:
            shown = str(escape(text)).replace("± ", "±&nbsp;")
            shown = f"<b>{shown}</b>" if getattr(text, "best", False) else shown
            value = getattr(text, "value", float("nan"))
            return f'<td data-value="{value:.10g}">{shown}</td>' if value == value else f"<td>{shown}</td>"
        if column == "flags":
            return f'<td class="text flags">{" ".join(map(explained, text.split()))}</td>'
        if column == "command" and text:
            return f'<td class="text"><code>{escape(text)}</code></td>'
        return f'<td class="text">{explained(text) if column in ("attack", "strongest") else escape(text)}</td>'

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return templates.get_template("page.html").render(
        games=list(zip(games, attack_tables, strict=True)),
        method_tables=method_tables,
        notes=notes,
        provenance=provenance,
        origins=origins,
        plots={title: [(panel, base64.b64encode(svg).decode()) for panel, svg in own] for title, own in plots.items()},
        overview=overview,
        details=lambda game: with_eps_reached(
            Table(game.title, _DETAILS, [_details(row, origins) for row in game.rows]),
            [row["eps_reached"] for row in game.rows],
        ),
        explained=explained,
        cells=lambda line, header: Markup("".join(map(cell, line, header))),
        terms_used=lambda: [(_TERM_IDS[term], term, TERMS[term]) for term in TERMS if term in used],
        text_columns=TEXT_COLUMNS,
        all_tied=ALL_TIED,
        format_eps=format_eps,
    )


def _details(row: Row, origins: Origins) -> list[str]:
    strongest = row["strongest"]
    if strongest and row["strongest_eps"] != row["eps"]:
        strongest += f" at {format_eps(row['strongest_eps'])}"
    return [
        row["model"], attack_in_words(row["attack"], row["attacks"]), Figure(format_eps(row["eps"]), row["eps"]),
        number(row["episodes"], "d"),
        number(row["distinct"], ".0f"), number(row["mean"]), interval(row), number(row["iqm"]),
        number(row["kept"], ".0%"), number(row["auc"]), number(row["flip_rate"], ".1%"), rank_of(row), strongest,
        row["flags"], origins.command(row) or "",
    ]  # fmt: skip
