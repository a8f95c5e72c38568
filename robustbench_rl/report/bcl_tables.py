"""The BCL paper's table: its six games under its four attacks."""

from collections import defaultdict
from collections.abc import Sequence

from robustbench_rl.envs.names import BCL_ATARI_GAMES
from robustbench_rl.eps import format_eps
from robustbench_rl.report.formats import Figure, Table, with_eps_reached
from robustbench_rl.report.tables import Game, with_standing
from robustbench_rl.results.schema import CLEAN
from robustbench_rl.results.standings import Row
from robustbench_rl.specs.attacks import suites

# The paper attacks its Atari agents in four ways, and its Procgen agents with PGD alone.
_ATARI = tuple(f"{name}NoFrameskip-v4" for name in BCL_ATARI_GAMES)
_GAMES = (*_ATARI, "procgen:fruitbot", "procgen:jumper")


def bcl_tables(games: Sequence[Game]) -> list[Table]:
    """One for each of the paper's games, if the results hold several. A single game's own table says as much."""
    tables = [_table(game) for env in _GAMES for game in games if game.rows[0]["env"] == env and not game.is_aside]
    tables = [table for table in tables if table.body]
    return tables if len(tables) > 1 else []


def _table(game: Game) -> Table:
    """A line for each agent and eps. On Atari, an agent that met only PGD has none."""
    attacks, cells = suites()["bcl"], defaultdict[tuple[str, float], dict[str, Row]](dict)
    for row in with_standing(game.rows):
        if row["attack"] in (CLEAN, *attacks):
            cells[row["model"], row["eps"]][row["attack"]] = row
    played = [attack for attack in attacks if any(attack in own for own in cells.values())]
    telling = set(attacks) - {"pgd"} if game.rows[0]["env"] in _ATARI else set(attacks)
    shown = {model for (model, _), own in cells.items() if own.keys() & telling}
    lines = [(model, eps) for model, eps in sorted(cells) if eps and model in shown]
    counts = {row["episodes"] for line in lines for row in cells[line].values()}
    most = max(counts, default=0)
    body = [
        [
            model,
            Figure(format_eps(eps), eps),
            _cell(cells[model, 0].get(CLEAN), most),
            *(_cell(cells[model, eps].get(attack), most) for attack in played),
        ]
        for model, eps in lines
    ]
    episodes = f"{most} episodes" + ", or as many as in brackets" * (len(counts) > 1)
    table = Table(f"{game.title}, under BCL's attacks, in {episodes}", ["model", "eps", "clean", *played], body)
    return with_eps_reached(table, [next(iter(cells[line].values()))["eps_reached"] for line in lines])


def _cell(row: Row | None, usual_episodes: int) -> Figure:
    if row is None:
        return Figure("-")
    figure: Figure = row["figure"]
    if (count := row["episodes"]) != usual_episodes:  # never bold, as it was not compared with its whole column
        return Figure(f"{figure} ({count})", figure.value)
    return figure
