"""Automatic reasons to doubt a leaderboard row."""

import pandas as pd

from robustbench_rl.leaderboard.columns import (
    IGNORES_SEED,
    NO_BETTER_THAN_BLIND,
    NO_GRADIENTS,
    PLAYER,
    UNAVERAGED,
    ZERO_GRADIENTS,
)
from robustbench_rl.leaderboard.statistics import describe_groups, paired_differences

BLACK_BOX = ("random", "square")
FEWEST_GAMES = 10
MOST_CUT_OFF = 0.25
NOISE = 3  # standard errors of the paired difference

FLAGS = {
    ZERO_GRADIENTS: "the policy's gradient is zero on many frames, so gradient attacks may overstate its robustness.",
    "black-box-wins": "an attack without gradients beat all those with them, so the gradients mislead.",
    "rises-with-eps": "the return is higher than at a smaller eps, so the attack is weak here.",
    UNAVERAGED: "the policy acts at random, and its scores do not average over its draws.",
    IGNORES_SEED: "the game does not repeat from its seed, so another run gives other figures.",
    NO_BETTER_THAN_BLIND: "it does not beat, beyond noise, the best player that ignores the game. If the clean row has "
    "this, check that the agent gets what it was trained on; see --inputs.",
    "few-games": f"fewer than {FEWEST_GAMES} different games were played, so the error bars mean little.",
    "cut-off": f"more than {MOST_CUT_OFF:.0%} of the episodes were stopped at --max-steps, before the game ended them.",
}
# These are about the model at that eps, so a row that sums up several attacks has them if any attack does.
CONTAGIOUS = [ZERO_GRADIENTS, "black-box-wins", UNAVERAGED]


def run_checks(table: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    """One column of truth values for each flag. The column `row` of `episodes` holds `table`'s index."""
    marked = episodes.loc[episodes["flags"] != "", ["row", "flags"]].drop_duplicates()
    raised = {
        flag: marked.loc[marked["flags"].str.contains(flag), "row"]
        for flag in (ZERO_GRADIENTS, UNAVERAGED, IGNORES_SEED, NO_GRADIENTS)
    }
    raised |= {
        "black-box-wins": _beaten_by_black_box(table, episodes, raised[NO_GRADIENTS]),
        NO_BETTER_THAN_BLIND: _no_better_than_blind(table, episodes),
        "rises-with-eps": _rising(table, episodes),
        "few-games": table.index[_games_played(table) < FEWEST_GAMES],
        "cut-off": table.index[table["cut_off"] > MOST_CUT_OFF * table["episodes"]],
    }
    return pd.DataFrame({flag: table.index.isin(raised[flag]) for flag in FLAGS}, table.index)


def _games_played(table: pd.DataFrame) -> pd.Series:
    """Older files count sequences of actions, and an agent may play many games alike. Their rivals show how many."""
    most = table.groupby(["env", "protocol"])["distinct"].transform("max").clip(upper=table["episodes"])
    return table["distinct"].where(table["knows_games"], most).fillna(table["episodes"])


def _clearly_higher(pairs: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    """The pairs whose second row scores above the first beyond noise."""
    gap = paired_differences(episodes, episodes, pairs)
    return pairs.loc[gap.index[gap["mean"] > NOISE * gap["sem"] + 1e-9]]


def _no_better_than_blind(table: pd.DataFrame, episodes: pd.DataFrame) -> pd.Index:
    leads = episodes.dropna(subset="blind_return")
    lead = describe_groups((leads["return"] - leads["blind_return"]).astype("float64"), leads["row"])
    return lead.index[lead["mean"] <= NOISE * lead["sem"].fillna(0) + 1e-9]


def _beaten_by_black_box(table: pd.DataFrame, episodes: pd.DataFrame, without_gradients: pd.Series) -> pd.Series:
    attacked, key = table[table["kind"] == "attack"].reset_index(names="row"), [*PLAYER, "eps"]
    black_box = attacked["family"].isin(BLACK_BOX) | attacked["row"].isin(without_gradients)
    best_gradient = attacked[~black_box].sort_values("mean", kind="stable").drop_duplicates(key)
    pairs = (
        attacked[black_box]
        .assign(first=lambda t: t["row"])
        .merge(best_gradient[key].assign(second=best_gradient["row"]))
    )
    return attacked.merge(_clearly_higher(pairs, episodes)[key].drop_duplicates())["row"]


def _rising(table: pd.DataFrame, episodes: pd.DataFrame) -> pd.Series:
    """Each row is held against clean play, and against its attack's lowest row at a smaller eps."""
    rows = table.reset_index(names="second").sort_values("eps", kind="stable")
    attacked, clean = rows[rows["kind"] == "attack"], rows[rows["kind"] == "clean"]
    curves = [attacked[name] for name in (*PLAYER, "attack")]
    records = attacked["second"].where(attacked["mean"] == attacked["mean"].groupby(curves).cummin())
    lowest_before = records.groupby(curves).ffill().groupby(curves).shift().dropna().astype("int64")
    pairs = [
        attacked.loc[lowest_before.index].assign(first=lowest_before),
        attacked.merge(clean[PLAYER].assign(first=clean["second"])),
    ]
    return _clearly_higher(pd.concat(pairs, ignore_index=True), episodes)["second"]
