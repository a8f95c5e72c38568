"""The tables of a game: one line for each agent, one for each agent and attack, and the notes that explain them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.report.formats import EPS_REACHED, Figure, Table, figure_of, number, rank_of, with_eps_reached
from robustbench_rl.results.checks import FLAGS
from robustbench_rl.results.schema import (
    ABSOLUTE_WORST_CASE,
    CERTIFICATES,
    CERTIFIED_RETURN,
    CLEAN,
    INAPPLICABLE,
    NO_BETTER_THAN_BLIND,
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
    "rank is at the line's highest eps, among the most agents that met the same attacks on the same seeds; "
    "a range means that intervals overlap."
)
BLIND_MARK = "†"
_BLIND_NOTE = f"{BLIND_MARK}: no better, beyond noise, than the best player that ignores the game."
_LOWEST = {OF_MEANS: "the lowest mean of", OF_EPISODES: "the mean of each episode's lowest return under"}
_BY_CHANCE = "Where the game or the agent draws at random, or the results do not tell, it is the lowest mean."
OTHER_BOXES = "These agents are not ranked, since each was attacked in its own box. See --eps-unit shared."
TRUE_WORST, UNRANKED = "true worst", "worst (not ranked)"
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

    @property
    def is_aside(self) -> bool:
        """Whether it is under another threat than the benchmark's own, or in each agent's own box."""
        return bool(self.rows[0]["threat"] != LINF or self.rows[0]["eps_unit"] == "std")


def by_game(leaderboard: pd.DataFrame) -> list[Game]:
    refused, found = _inapplicable(leaderboard), []
    for title, frame in games(leaderboard):
        rows = frame.to_dict("records")
        game = rows[0]["env"], rows[0]["threat"]
        found.append(Game(title, rows, sections(rows), [cell for cell in refused if (cell.env, cell.threat) == game]))
    return sorted(found, key=lambda game: game.is_aside)


def overview(game: Game, section: Section) -> Table:
    """A column that no agent has a figure for is left out."""
    agents = section.agents
    ranks_by = attack_in_words(agents[0].worst["attack"] if agents[0].worst else WORST, SEPARATOR.join(section.met))
    header = ["rank", "model", "clean", ranks_by, UNRANKED, TRUE_WORST, "blind", "certificate", "flags"]
    clean = _Peers.among([agent.clean for agent in agents if agent.clean])
    attacked = _Peers.among([agent.worst for agent in agents if agent.worst and section.in_one_box])
    body = [_overview_line(agent, clean, attacked) for agent in agents]
    kept = [at for at in range(len(header)) if header[at] == "model" or any(line[at] not in ("", "-") for line in body)]
    if all(agent.unranked["mean"] == agent.worst["mean"] for agent in agents if agent.unranked and agent.worst):
        kept = [at for at in kept if header[at] != UNRANKED]
    title = f"{game.title}, {section.heading}"
    table, reached = (
        Table(title, [header[at] for at in kept], [[line[at] for at in kept] for line in body]),
        _reached(game),
    )
    return with_eps_reached(table, [reached[agent.name] for agent in agents])


def _reached(game: Game) -> dict[str, float]:
    return {row["model"]: row["eps_reached"] for row in game.rows}


class _Peers(NamedTuple):
    """Of some rows at one attack and eps, those that a table ranks: the most that met it on equal terms."""

    terms: tuple[str, str] | None
    best: float | None  # None if there is nothing to tell them apart

    @classmethod
    def among(cls, rows: Sequence[Row]) -> Self:
        counts = Counter(map(_terms, rows))
        terms = max(counts, key=counts.__getitem__, default=None)
        figures = {figure_of(row).value for row in rows if _terms(row) == terms}
        return cls(terms, max(figures) if len(figures) > 1 else None)

    def figure(self, row: Row) -> Figure:
        """An agent that has lost all its skill is never the best."""
        figure, is_blind = figure_of(row), row["attack"] != CLEAN and NO_BETTER_THAN_BLIND in row["flags"]
        is_best = _terms(row) == self.terms and figure.value == self.best and NO_BETTER_THAN_BLIND not in row["flags"]
        return Figure(f"{BLIND_MARK} " * is_blind + figure, figure.value, is_best)

    def rank(self, row: Row) -> Figure:
        return rank_of(row) if self.best is not None and _terms(row) == self.terms else Figure("-")


def _terms(row: Row) -> tuple[str, str]:
    return row["cohort"], row["seeds"]


def _overview_line(agent: Agent, of_clean: _Peers, of_worst: _Peers) -> list[str]:
    clean, worst, certificate = agent.clean, agent.worst, agent.certificate
    blind, certified = clean["blind"] if clean else float("nan"), Figure("-")
    if certificate:
        figure = figure_of(certificate)
        certified = Figure(f"{figure} at eps {format_eps(certificate['eps'])}", figure.value)
    return [
        of_worst.rank(worst) if worst else Figure("-"),
        agent.name,
        of_clean.figure(clean) if clean else Figure("-"),
        of_worst.figure(worst) if worst else Figure("-"),
        _Peers(None, None).figure(agent.unranked) if agent.unranked else Figure("-"),
        _both_ends(agent.unranked or worst, certificate),
        number(blind, ".0f" if abs(blind) >= 100 else ".2f"),
        certified,
        " ".join(dict.fromkeys(flag for row in (clean, worst) if row for flag in doubts(row))),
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


def with_standing(rows: Sequence[Row]) -> list[Row]:
    """Adds each row's `figure` and `shown_rank`, so that a column never mixes ranks within different sets of rows."""
    columns = defaultdict[tuple[str, float], list[Row]](list)
    for row in rows:
        columns[row["attack"], row["eps"]].append(row)
    peers = {key: _Peers.among(own) for key, own in columns.items()}
    pairs = ((row, peers[row["attack"], row["eps"]]) for row in rows)
    return [row | {"figure": among.figure(row), "shown_rank": among.rank(row)} for row, among in pairs]


def attack_table(game: Game) -> Table:
    """A table with a line for each agent and attack, and a column for each eps."""
    grid = sorted({row["eps"] for row in game.rows} - {0})
    lines = defaultdict[str, defaultdict[str, list[Row]]](lambda: defaultdict(list))
    for row in with_standing(game.rows):
        lines[row["model"]][row["attack"]].append(row)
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
            _flags(line),
        ]


def _name_of_line(attack: str, rows: list[Row]) -> str:
    """The attacks of `worst` may grow with eps. It is named for those at the last eps that had only step attacks."""
    names = [attack_in_words(attack, row["attacks"]) for row in rows]
    if not (last := max((at + 1 for at, name in enumerate(names) if name != attack), default=0)):
        return attack
    return names[last - 1] + f" (to eps {format_eps(rows[last - 1]['eps'])})" * (last < len(rows))


def doubts(row: Row) -> list[str]:
    """Its flags. That an attack leaves no skill is a result, which the figure shows, and no reason for doubt."""
    return [flag for flag in row["flags"].split() if flag != NO_BETTER_THAN_BLIND or row["attack"] == CLEAN]


def _flags(line: list[Row]) -> str:
    """A flag names its columns, unless every attacked figure of the line has it."""
    raised, attacked = defaultdict[str, list[float]](list), {row["eps"] for row in line} - {0}
    for row in line:
        for flag in doubts(row):
            raised[flag].append(row["eps"])

    def where(grid: list[float]) -> str:
        columns = SEPARATOR.join(format_eps(eps) if eps else "clean" for eps in grid)
        return "" if attacked.issubset(grid) else f" ({columns})"

    return " ".join(flag + where(raised[flag]) for flag in FLAGS if flag in raised)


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
    if table.loc[table["kind"] != "clean", "flags"].str.contains(NO_BETTER_THAN_BLIND).any():
        yield _BLIND_NOTE
    raised = {flag for row in table[["attack", "flags"]].drop_duplicates().to_dict("records") for flag in doubts(row)}
    yield from (f"{flag}: {meaning}" for flag, meaning in FLAGS.items() if flag in raised)
    yield from leaderboard.attrs.get(REMARKS, [])
