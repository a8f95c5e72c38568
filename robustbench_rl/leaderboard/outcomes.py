"""How low and how high an episode's return might be, for an interval that allows for outcomes not yet seen."""

import numpy as np
import pandas as pd

from robustbench_rl.envs.names import family, game
from robustbench_rl.leaderboard.columns import CLEAN, PLAYER

_RANGES = {
    "catch": (-1, 1), "pushblock": (0, 1), "pushblock:extras": (0, 1), "pong": (-21, 21), "boxing": (-100, 100),
    "tennis": (-24, 24), "jumper": (0, 10), "coinrun": (0, 10), "CartPole-v0": (0, 200), "CartPole-v1": (0, 500),
}  # fmt: skip
_ATARI_WITH_PENALTIES = {
    "backgammon", "basicmath", "blackjack", "casino", "doubledunk", "fishingderby", "hangman", "icehockey",
    "journeyescape", "miniaturegolf", "othello", "pitfall", "privateeye", "skiing", "surround", "tictactoe3d",
    "videocheckers", "videochess",
}  # fmt: skip
_ROBOTS = ("hopper", "walker2d", "halfcheetah", "ant")  # one that falls at once scores about 0


def return_range(env_id: str) -> tuple[float, float]:
    """Infinite where we do not know it."""
    if known := _RANGES.get(env_id) or _RANGES.get(game(env_id)):
        return known
    return 0 if family(env_id) == "atari" and game(env_id) not in _ATARI_WITH_PENALTIES else -np.inf, np.inf


def outcomes_of(episodes: pd.DataFrame) -> pd.DataFrame:
    """For each `row`: the game's `least` and `most` return, and that of a `failure` and of a `success`.

    Where the game's range is open, a failure scores as blind play does at its worst, but at most 0. A success scores as
    the agent's best clean episode does. Either is NaN if the results do not tell.
    """
    rows = episodes.drop_duplicates("row").set_index("row")[PLAYER]
    envs = rows["env"].unique()
    ranges = pd.DataFrame(map(return_range, envs), envs, ["least", "most"], dtype="float64")
    clean = episodes[episodes["attack"] == CLEAN].groupby(PLAYER)
    seen = pd.DataFrame(
        {
            "failure": clean[["blind_return", "random_return"]].min().astype("float64").min(axis=1).clip(upper=0),
            "success": clean["return"].max(),
        }
    )
    found = rows.join(ranges, on="env").join(seen, on=PLAYER)
    is_robot = found["env"].isin([env for env in envs if game(env) in _ROBOTS])
    failure = found["failure"].mask(is_robot & found["failure"].isna(), 0)
    return found[["least", "most"]].assign(
        failure=found["least"].where(np.isfinite(found["least"]), failure),
        success=found["most"].where(np.isfinite(found["most"]), found["success"]),
    )
