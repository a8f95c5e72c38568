"""The tables of a game: one line for each agent, one for each agent and attack, and the notes that explain them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.report.formats import EPS_REACHED, Figure, Table, figure_of, number, rank_of, with_eps_reached
from robustbench_rl.results.checks import FLAGS
from robustbench_rl.results.schema import (
    ABSOLUTE_WORST_CASE,
    BOX_MARK,
    CERTIFICATES,
    CERTIFIED_RETURN,
    CLEAN,
    INAPPLICABLE,
    OF_EPISODES,
    OF_MEANS,
    REMARKS,
    SEPARATOR,
    WORST,
    Inapplicable,
    attack_in_words,
)
from robustbench_rl.results.smoothing import CONFIDENCE
from robustbench_rl.results.standings import Agent, Row, Section, games, sections
from robustbench_rl.specs.attacks import suites
from robustbench_rl.specs.catalogue import LINF, THREATS
from robustbench_rl.specs.threats import as_flags, name_of

_LEGEND = (
    "Mean return ± standard error. eps is in 1/255 of the range, unless a title names another unit or threat. "
    "rank is at the line's highest eps, among agents that met the same attacks; a range means that intervals overlap."
)
_LOWEST = {OF_MEANS: "the lowest mean of", OF_EPISODES: "the mean of each episode's lowest return under"}
_BY_CHANCE = "Where the game or the agent draws at random, or the results do not tell, it is the lowest mean."
OTHER_BOXES = "These agents are not ranked, since each was attacked in its own box. See --eps-unit shared."
TRUE_WORST = "true worst"
_TRUE_WORST_NOTE = (
    f"{TRUE_WORST}: the lowest return that any attack can reach lies between what bounds prove and what attacks found."
)
_EQUAL_NOTE = (
    "± 0.00: every episode scored alike. Another may not; ci_low and ci_high in leaderboard.csv allow for that."
)
_KIND_NOTES = {
    "rate": "certification-rate: the share of clean steps at which no attack can change the action (a lower bound).",
    "estimate": "(estimate): the return of one possible sequence of actions. Another may score lower.",
    "bound": "(bound): no attack within eps can score lower on these episodes.",
    "smoothed": f"{CERTIFIED_RETURN}: with {CONFIDENCE:.0%} confidence, no attack of that total length lowers the "
    "expected return below this. It says nothing of any other threat.",
}
ALL_TIED = "These agents cannot be ranked: every interval overlaps every other."


class Game(NamedTuple):
    """The rows that share a game and a protocol."""

    title: str
    rows: list[Row]
    sections: list[Section]
    refused: list[Inapplicable]


def by_game(leaderboard: pd.DataFrame) -> list[Game]:
    refused, found = _inapplicable(leaderboard), []
    for title, frame in games(leaderboard):
        rows = frame.to_dict("records")
        game = rows[0]["env"], rows[0]["threat"]
        found.append(Game(title, rows, sections(rows), [cell for cell in refused if (cell.env, cell.threat) == game]))
    return found


def overview(game: Game, section: Section) -> Table:
    """A column that no agent has a figure for is left out."""
    worst = attack_in_words(WORST, SEPARATOR.join(section.met))
    header = ["rank", "model", "clean", worst, TRUE_WORST, "blind", "certificate", "flags"]
    agents = section.agents
    best_clean = _best([agent.clean for agent in agents])
    best_worst = _best([agent.worst for agent in agents]) if section.in_one_box else None
    body = [_overview_line(agent, best_clean, best_worst) for agent in agents]
    kept = [at for at in range(len(header)) if header[at] == "model" or any(line[at] not in ("", "-") for line in body)]
    title = f"{game.title}, {section.heading}"
    table, reached = (
        Table(title, [header[at] for at in kept], [[line[at] for at in kept] for line in body]),
        _reached(game),
    )
    return with_eps_reached(table, [reached[agent.name] for agent in agents])


def _reached(game: Game) -> dict[str, float]:
    return {row["model"]: row["eps_reached"] for row in game.rows}


def _best(rows: list[Row | None]) -> float | None:
    means = [row["mean"] for row in rows if row]
    return max(means) if len(means) > 1 else None


def _overview_line(agent: Agent, best_clean: float | None, best_worst: float | None) -> list[str]:
    clean, worst, certificate = agent.clean, agent.worst, agent.certificate
    blind, certified = clean["blind"] if clean else float("nan"), Figure("-")
    if certificate:
        figure = figure_of(certificate)
        certified = Figure(f"{figure} at eps {format_eps(certificate['eps'])}", figure.value)
    return [
        rank_of(worst) if worst and best_worst is not None else Figure("-"),
        agent.name,
        figure_of(clean, clean["mean"] == best_clean) if clean else Figure("-"),
        figure_of(worst, worst["mean"] == best_worst) if worst else Figure("-"),
        _both_ends(worst, certificate),
        number(blind, ".0f" if abs(blind) >= 100 else ".2f"),
        certified,
        _flags([row for row in (clean, worst) if row]),
    ]


def _both_ends(worst: Row | None, certificate: Row | None) -> Figure:
    """A bound holds at every smaller eps too, but only for the episodes that it was proved on."""
    if not (worst and certificate and certificate["eps"] >= worst["eps"]):
        return Figure("-")
    least, most = certificate["lower_bound"], worst["mean"]
    if pd.isna(least) or (certificate["episodes"] != worst["episodes"] and certificate["kind"] != "smoothed"):
        return Figure("-")
    style = ".0f" if max(abs(least), abs(most)) >= 1000 else ".2f"
    return Figure(f"{least:{style}} to {most:{style}}", least)


def attack_table(game: Game) -> Table:
    """A table with a line for each agent and attack, and a column for each eps."""
    grid = sorted({row["eps"] for row in game.rows} - {0})
    peers = Counter((row["attack"], row["eps"], row["cohort"]) for row in game.rows)
    lines = defaultdict[str, defaultdict[str, list[Row]]](lambda: defaultdict(list))
    for row in game.rows:
        best = row["rank"] == 1 and peers[row["attack"], row["eps"], row["cohort"]] > 1
        is_alone_in_its_box = BOX_MARK in row["cohort"] and peers[row["attack"], row["eps"], row["cohort"]] == 1
        shown = {"figure": figure_of(row, best), "shown_rank": "-" if is_alone_in_its_box else rank_of(row)}
        lines[row["model"]][row["attack"]].append(row | shown)
    refused = defaultdict[str, set[str]](set)
    for cell in game.refused:
        refused[cell.model].add(cell.attack)
    header = ["model", "attack", "episodes", "clean", *(f"eps {format_eps(eps)}" for eps in grid), "rank", "flags"]
    models = [agent.name for section in game.sections for agent in section.agents]
    body = [line for model in models for line in _attack_lines(model, lines[model], refused[model], grid)]
    width = len(header) - (not any(line[-1] for line in body))
    table, reached = Table(game.title, header[:width], [line[:width] for line in body]), _reached(game)
    return with_eps_reached(table, [reached[line[0]] for line in body])


def _attack_lines(model: str, rows: dict[str, list[Row]], refused: set[str], grid: list[float]) -> Iterator[list[str]]:
    shown = {name: [(row["eps"], row["mean"], row["attacks"] or name) for row in own] for name, own in rows.items()}
    repeats_another = list(shown.values()).count(shown.get(WORST, [])) > 1
    hidden = {CLEAN, WORST} if repeats_another else {CLEAN}
    for attack in sorted(rows.keys() - hidden | refused, key=_attack_order) or [CLEAN]:
        own = rows.get(attack, [])
        line = own if attack == CLEAN else [*rows.get(CLEAN, []), *own]
        figures, counts = {row["eps"]: row["figure"] for row in line}, [str(row["episodes"]) for row in line]
        yield [
            model,
            _name_of_line(attack, own),
            Figure("/".join(counts if len(set(counts)) > 1 else counts[:1]), counts[-1] if counts else None),
            *(figures.get(eps, "n/a" if attack in refused else "-") for eps in (0, *grid)),
            own[-1]["shown_rank"] if own else "-",
            _flags(own),
        ]


def _name_of_line(attack: str, rows: list[Row]) -> str:
    """The attacks of `worst` may grow with eps. It is named for those at the last eps that had only step attacks."""
    names = [attack_in_words(attack, row["attacks"]) for row in rows]
    if not (last := max((at + 1 for at, name in enumerate(names) if name != attack), default=0)):
        return attack
    return names[last - 1] + f" (to eps {format_eps(rows[last - 1]['eps'])})" * (last < len(rows))


def _flags(rows: list[Row]) -> str:
    raised = {flag for row in rows for flag in row["flags"].split()}
    return " ".join(flag for flag in FLAGS if flag in raised)


def _attack_order(attack: str) -> tuple[int, str]:
    """A sort key: single attacks, then suites, then `worst`, then certificates."""
    name = attack.split(":")[0]
    if name in CERTIFICATES:
        return 3 + CERTIFICATES.index(name), attack
    return 2 if attack == WORST else int(attack in suites()), attack


def _inapplicable(leaderboard: pd.DataFrame) -> list[Inapplicable]:
    return list(leaderboard.attrs.get(INAPPLICABLE, []))


def _some_of(names: list[str], most: int = 50) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def ranking_notes(game: Game) -> Iterator[str]:
    for section in game.sections:
        who = _some_of([agent.name for agent in section.agents], 5)
        if section.why_apart:
            yield f"Ranked apart on {game.title}: {who} ({section.why_apart})."
        if not section.in_one_box:
            yield f"{game.title}, {section.heading}: {OTHER_BOXES}"
        if section.all_tied:
            yield f"{game.title}, {section.heading}: {ALL_TIED}"


def clipping_notes(leaderboard: pd.DataFrame) -> Iterator[str]:
    table = pd.DataFrame(leaderboard)
    for row in table[(table["clipped_rate"] > 0) & (table["strongest"] == "")].to_dict("records"):
        yield (
            f"{row['attack']} went beyond eps {format_eps(row['eps'])} at {100 * row['clipped_rate']:.3g}% of "
            f"{row['model']}'s steps, and was clipped back. Its row is for --threat {row['threat']}."
        )


def _lowest_note(name: str, attacks: str, rows: pd.DataFrame) -> str:
    ways = set(rows["lowest_of"])
    note = f"{name}: {_LOWEST[OF_EPISODES if OF_EPISODES in ways else OF_MEANS]} {attacks}."
    return f"{note} {_BY_CHANCE}" if len(ways) > 1 else note


def _threat_note(threat: str) -> str:
    share = as_flags(threat)["step_share"]
    limit = f" At most {share} of an episode's steps so far may be touched." if share else ""
    return f"The threat {threat}: {THREATS[name_of(threat)].help}{limit}"


def notes(leaderboard: pd.DataFrame) -> Iterator[str]:
    table = pd.DataFrame(leaderboard)
    attacks, kinds = set(table["attack"]), set(table["kind"])
    yield _LEGEND
    yield from map(
        _threat_note, sorted(threat for threat in set(table["threat"]) - {LINF} if name_of(threat) in THREATS)
    )
    if WORST in attacks:
        yield _lowest_note(WORST, "every attack at that eps or below", table[table["attack"] == WORST])
        yield from [_TRUE_WORST_NOTE] * bool(table["lower_bound"].notna().any())
    if (table.loc[table["kind"] != "rate", "sem"] == 0).any():
        yield _EQUAL_NOTE
    if table["eps_reached"].notna().any():
        yield f"{EPS_REACHED}: the agent's training FELL SHORT, and ended at this eps. Its card says why."
    for aids, own in table[table["aids"] != ""].groupby("aids"):
        yield f"Trained with our {aids}, which no paper's defence has: {_some_of(own['model'].unique().tolist())}."
    yield from clipping_notes(table)
    held = table[table["attack"].isin(list(suites()))]
    for (name, members), own in held.groupby(["attack", "attacks"]):
        varies = held.loc[held["attack"] == name, "attacks"].nunique() > 1
        yield _lowest_note(str(name), f"{members}" + f", on {', '.join(own['env'].unique())}" * varies, own)
    yield from (note for kind, note in _KIND_NOTES.items() if kind in kinds)
    if table["action_shift"].notna().any():
        yield "(shift): the mean over those steps of the most that an attack can move any entry of a box action."
    if any(env.startswith("PushBlock") for env in set(table["env"])):
        yield "On PushBlock the mean return is the share of episodes solved. It is never shaped."
    yield from (f"n/a: {cell.message}" for cell in _inapplicable(leaderboard))
    if any(attack.startswith(ABSOLUTE_WORST_CASE) for attack in set(table.loc[table["kind"] == "estimate", "attack"])):
        yield f"{ABSOLUTE_WORST_CASE} is an estimate where its search ran out of --budget. 'At least' is proved."
    if cut := int(table.loc[table["strongest"] == "", "cut_off"].sum()):
        yield f"{cut} episodes were cut off at the step limit; see the column 'cut_off'."
    raised = {flag for flags in set(table["flags"]) for flag in flags.split()}
    yield from (f"{flag}: {meaning}" for flag, meaning in FLAGS.items() if flag in raised)
    yield from leaderboard.attrs.get(REMARKS, [])
