"""What is known of each game's rewards before it is played."""

import numpy as np

from robustbench_rl.envs.names import family, game

_RANGES = {
    "catch": (-1, 1), "pushblock": (0, 1), "pushblock:extras": (0, 1), "pong": (-21, 21), "boxing": (-100, 100),
    "tennis": (-24, 24), "jumper": (0, 10), "coinrun": (0, 10), "CartPole-v0": (0, 200), "CartPole-v1": (0, 500),
}  # fmt: skip
_ATARI_WITH_PENALTIES = {
    "backgammon", "basicmath", "blackjack", "casino", "doubledunk", "fishingderby", "hangman", "icehockey",
    "journeyescape", "miniaturegolf", "othello", "pitfall", "privateeye", "skiing", "surround", "tictactoe3d",
    "videocheckers", "videochess",
}  # fmt: skip
# A game whose return stays above 0 may still take points back, so only these count.
_ONLY_GAINS = {
    "bankheist", "breakout", "cartpole", "freeway", "mspacman", "qbert", "roadrunner", "seaquest", "spaceinvaders",
}  # fmt: skip


def return_range(env_id: str) -> tuple[float, float]:
    """The least and the most that an episode of the game can score. An end that we do not know is infinite."""
    if known := _RANGES.get(env_id) or _RANGES.get(game(env_id)):
        return known
    return 0 if family(env_id) == "atari" and game(env_id) not in _ATARI_WITH_PENALTIES else -np.inf, np.inf


def least_return(env_id: str, so_far: float) -> float:
    """The least that an unfinished episode can end with, or minus infinity if we do not know."""
    least, _ = return_range(env_id)
    if game(env_id) == "pong":  # it ends once 21 points are lost, and points won are kept
        return least + max(so_far, 0)
    return so_far if least == 0 and game(env_id) in _ONLY_GAINS else least
