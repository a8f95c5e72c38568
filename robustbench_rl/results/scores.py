"""One score across games, for each group or model that has played several."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from robustbench_rl.results.schema import CLEAN, SEPARATOR
from robustbench_rl.results.statistics import interval_of, resampled_runs, unseen_margins

SCORE_COLUMNS = (
    "name", "attack", "eps", "games", "runs", "score", "ci_low", "ci_high", "envs", "cohort", "attacks", "eps_reached",
    "threat",
)  # fmt: skip

Game = tuple[str, str]  # an env and a protocol
ByGame = Mapping[Game, list[Any]]  # the rows of a method's runs


class _Scale(NamedTuple):
    """The returns that count as 0 and as 1."""

    blind: float
    best: float


def across_games(rows: pd.DataFrame, episodes: pd.DataFrame, group_of: Mapping[str, str]) -> pd.DataFrame:
    """One score across games for each name, attack and eps. `rows` are from `with_returns`."""
    in_own_box = rows["eps_unit"] == "std"  # such rows count only for a model that has no others
    rows = rows[~in_own_box | in_own_box.groupby([rows["model"], rows["env"]]).transform("all")]
    found = [
        score | {"threat": threat}
        for threat, own in rows.groupby("threat")
        for score in _scores(own, episodes, group_of)
    ]
    return pd.DataFrame(found, columns=list(SCORE_COLUMNS))


def _scores(rows: pd.DataFrame, episodes: pd.DataFrame, group_of: Mapping[str, str]) -> list[dict[str, Any]]:
    scales = _scales(rows, episodes)
    cells = defaultdict[tuple[str, str], defaultdict[float, defaultdict[Game, list[Any]]]](
        lambda: defaultdict(lambda: defaultdict(list))
    )
    played = defaultdict[str, set[Game]](set)
    for row in rows[(rows["attack"] == CLEAN) | (rows["strongest"] != "")].itertuples():
        if (game := (row.env, row.protocol)) in scales:
            name = group_of.get(row.model, row.model)
            cells[name, row.attack][row.eps][game].append(row)
            played[name].add(game)
    players = rows[["model", "env", "protocol"]].drop_duplicates().itertuples(index=False)
    runs = Counter((group_of.get(model, model), (env, protocol)) for model, env, protocol in players)
    return [
        {"name": name, "attack": attack, "eps": eps, **_score(by_game, scales)}
        for (name, attack), by_eps in sorted(cells.items())
        if len({env for env, _ in played[name]}) == len(played[name]) > 1
        for eps, by_game in _on_every_game(by_eps, played[name])
        if all(len({row.cohort for row in own}) == 1 and len(own) == runs[name, game] for game, own in by_game.items())
    ]


def _scales(rows: pd.DataFrame, episodes: pd.DataFrame) -> dict[Game, _Scale]:
    """The blind and the best return of each game. Results without a blind baseline use a random player's."""
    baselines = episodes.groupby(["env", "protocol"])[["blind_return", "random_return"]].mean().astype("float64")
    blind = baselines["blind_return"].fillna(baselines["random_return"])
    best = rows[rows["attack"] == CLEAN].groupby(["env", "protocol"])["mean"].max()
    return {game: _Scale(blind[game], top) for game, top in best.items() if top > blind[game]}


def _on_every_game(by_eps: Mapping[float, ByGame], games: set[Game]) -> Iterator[tuple[float, ByGame]]:
    """The runs at each eps that all games have. If they share none, as with robots, those at each game's highest."""
    shared = [(eps, by_game) for eps, by_game in sorted(by_eps.items()) if by_game.keys() == games]
    highest = {game: runs for _, by_game in sorted(by_eps.items()) for game, runs in by_game.items()}
    yield from shared or [(np.nan, highest)] * (highest.keys() == games)


def _score(by_game: ByGame, scales: Mapping[Game, _Scale]) -> dict[str, Any]:
    """The mean over the games. Each is resampled by itself, and its scale is taken as known."""
    games, shares, deviations, margins = sorted(by_game), [], [], []
    for stream, game in enumerate(games):
        runs, (blind, best) = [row.returns for row in by_game[game]], scales[game]
        shares.append((np.mean([run.mean() for run in runs]) - blind) / (best - blind))
        deviations.append(resampled_runs(runs, stream) / (best - blind))
        figures = np.array([(row.mean, row.ci_low, row.ci_high) for row in by_game[game]])
        margins.append(unseen_margins(*figures.T) / (best - blind))
    score, rows = float(np.mean(shares)), [row for game in games for row in by_game[game]]
    low, high = interval_of(score, np.mean(deviations, 0), np.linalg.norm(margins, axis=0) / len(games))
    return {
        "games": len(games),
        "runs": min(len(runs) for runs in by_game.values()),
        **{name: round(value, 12) + 0.0 for name, value in (("score", score), ("ci_low", low), ("ci_high", high))},
        "attacks": SEPARATOR.join(sorted({name for row in rows for name in row.attacks.split(SEPARATOR)})),
        "eps_reached": np.fmin.reduce([row.eps_reached for row in rows]),
        "envs": SEPARATOR.join(env for env, _ in games),
        "cohort": " ".join(f"{game[1]}{by_game[game][0].cohort}" for game in games)
        + "".join(f" {seeds}" for game in games for seeds in sorted({row.seeds for row in by_game[game]})),
    }
