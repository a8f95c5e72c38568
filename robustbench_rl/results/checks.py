"""Automatic reasons to doubt a leaderboard row, and to refuse a certificate that an attack contradicts."""

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.errors import FalseCertificateError
from robustbench_rl.results.noise import beyond_noise
from robustbench_rl.results.schema import (
    ABSOLUTE_WORST_CASE,
    CERTIFICATES,
    IGNORES_SEED,
    NO_BETTER_THAN_BLIND,
    NO_GRADIENTS,
    NOT_CONVERGED,
    PLAYER,
    UNAVERAGED,
    ZERO_GRADIENTS,
)
from robustbench_rl.results.statistics import describe_groups, paired_differences
from robustbench_rl.specs.catalogue import ATTACKS

FEWEST_GAMES = 10
MOST_CUT_OFF = 0.25
_CLEAR_GAIN = 0.05  # of the clean return

FLAGS = {
    ZERO_GRADIENTS: "the policy's gradient is zero on many frames, so gradient attacks may overstate its robustness.",
    "black-box-wins": "an attack without gradients beat all those with them, so the gradients mislead.",
    NOT_CONVERGED: "a probe with more steps or a wider beam did clearly more harm, so the true figure is lower.",
    "rises-with-eps": "the return is higher than at a smaller eps, so the attack is weak here.",
    UNAVERAGED: "the policy acts at random, and its scores do not average over its draws.",
    IGNORES_SEED: "the game does not repeat from its seed, so another run gives other figures.",
    NO_BETTER_THAN_BLIND: "it does not beat, beyond noise, the best player that ignores the game, even unattacked. "
    "Check that the agent gets what it was trained on; see --inputs.",
    "few-games": f"fewer than {FEWEST_GAMES} different games were played, so the error bars mean little.",
    "cut-off": f"more than {MOST_CUT_OFF:.0%} of the episodes were stopped at --max-steps, before the game ended them.",
}
# These are about the model at that eps, so a row that sums up several attacks has them if any attack does.
INHERITED_FLAGS = [ZERO_GRADIENTS, "black-box-wins", UNAVERAGED]


def run_checks(table: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    """One column of truth values for each flag. The column `row` of `episodes` holds `table`'s index."""
    marked = episodes.loc[episodes["flags"] != "", ["row", "flags"]].drop_duplicates()
    raised = {
        flag: marked.loc[marked["flags"].str.contains(flag), "row"]
        for flag in (ZERO_GRADIENTS, UNAVERAGED, IGNORES_SEED, NO_GRADIENTS, NOT_CONVERGED)
    }
    raised |= {
        "black-box-wins": _beaten_by_black_box(table, episodes, raised[NO_GRADIENTS]),
        NO_BETTER_THAN_BLIND: no_better_than_blind(episodes),
        NOT_CONVERGED: pd.concat([raised[NOT_CONVERGED], _beaten_by_their_probe(table, episodes)]),
        "rises-with-eps": _rising(table, episodes),
        "few-games": table.index[_games_played(table) < FEWEST_GAMES],
        "cut-off": table.index[table["cut_off"] > MOST_CUT_OFF * table["episodes"]],
    }
    return pd.DataFrame({flag: table.index.isin(raised[flag]) for flag in FLAGS}, table.index)


def _games_played(table: pd.DataFrame) -> pd.Series:
    """How many different games each row played. Older files count only actions, so they get any rival's best count."""
    most = table.groupby(["env", "protocol"])["distinct"].transform("max").clip(upper=table["episodes"])
    return table["distinct"].where(table["knows_games"], most).fillna(table["episodes"])


def _clearly_higher(pairs: pd.DataFrame, episodes: pd.DataFrame) -> pd.DataFrame:
    """The pairs whose second row scores above the first beyond noise."""
    gap = paired_differences(episodes, episodes, pairs)
    return pairs.loc[gap.index[beyond_noise(gap["mean"], gap["sem"])]]


def no_better_than_blind(episodes: pd.DataFrame) -> pd.Index:
    leads = episodes.dropna(subset="blind_return")
    lead = describe_groups((leads["return"] - leads["blind_return"]).astype("float64"), leads["row"])
    return lead.index[~beyond_noise(lead["mean"], lead["sem"].fillna(0))]


def _beaten_by_their_probe(table: pd.DataFrame, episodes: pd.DataFrame) -> pd.Series:
    if (probed := episodes.dropna(subset="probe_return")).empty:
        return probed["row"]
    gain = describe_groups((probed["return"] - probed["probe_return"]).astype("float64"), probed["row"])
    clean = table.loc[table["kind"] == "clean", [*PLAYER, "mean"]].drop_duplicates(PLAYER)
    size = table.loc[gain.index, PLAYER].merge(clean, how="left")["mean"].abs().fillna(0).to_numpy()
    return gain.index[beyond_noise(gain["mean"], gain["sem"]) & (gain["mean"] > _CLEAR_GAIN * size)].to_series()


def _beaten_by_black_box(table: pd.DataFrame, episodes: pd.DataFrame, without_gradients: pd.Series) -> pd.Series:
    attacked, key = table[table["kind"] == "attack"].reset_index(names="row"), [*PLAYER, "eps"]
    ours = [name for name, entry in ATTACKS.items() if entry.black_box]
    black_box = attacked["family"].isin(ours) | attacked["row"].isin(without_gradients)
    if not black_box.any():
        return attacked.loc[black_box, "row"]
    best_gradient = attacked[~black_box].sort_values("mean", kind="stable").drop_duplicates(key)
    pairs = (
        attacked[black_box]
        .assign(first=lambda t: t["row"])
        .merge(best_gradient[key].assign(second=best_gradient["row"]))
    )
    return attacked.merge(_clearly_higher(pairs, episodes)[key].drop_duplicates())["row"]


def _rising(table: pd.DataFrame, episodes: pd.DataFrame) -> pd.Series:
    """The rows that score clearly above clean play, or above their attack's lowest row at a smaller eps."""
    rows = table.reset_index(names="second").sort_values("eps", kind="stable")
    attacked, clean = rows[rows["kind"] == "attack"], rows[rows["kind"] == "clean"]
    if attacked.empty:
        return attacked["second"]
    curves = [attacked[name] for name in (*PLAYER, "attack")]
    records = attacked["second"].where(attacked["mean"] == attacked["mean"].groupby(curves).cummin())
    lowest_before = records.groupby(curves).ffill().groupby(curves).shift().dropna().astype("int64")
    pairs = [
        attacked.loc[lowest_before.index].assign(first=lowest_before),
        attacked.merge(clean[PLAYER].assign(first=clean["second"])),
    ]
    return _clearly_higher(pd.concat(pairs, ignore_index=True), episodes)["second"]


def refuse_contradictions(episodes: pd.DataFrame) -> None:
    """A certificate at one eps holds at every smaller one. If an attack breaks it, no table may show either."""
    labels = [name for name in episodes["attack"].unique() if name.split(":")[0] in CERTIFICATES]
    if not labels:
        return
    repeats, is_certificate = ~episodes["flags"].str.contains(IGNORES_SEED), episodes["attack"].isin(labels)
    proofs = episodes[repeats & is_certificate]
    is_complete = proofs["attack"].str.startswith(ABSOLUTE_WORST_CASE) & proofs["complete"].fillna(False)
    proofs = proofs.assign(
        is_bound=is_complete | proofs["lower_bound"].notna(),
        least=proofs["lower_bound"].mask(is_complete, proofs["return"]).astype("float64"),
        # A box action may move a little on a certified step, and so lead to states that were not certified.
        is_unflippable=(proofs["certified"] == proofs["length"]).fillna(False)
        & (proofs["action_shift"].isna() | (proofs["length"] == 1)),
    )
    both = episodes[repeats & ~is_certificate].merge(
        proofs[proofs["is_bound"] | proofs["is_unflippable"]], on=[*PLAYER, "seed"], suffixes=("", "_proved")
    )
    below = both["is_bound"] & (both["return"] < both["least"] - 1e-9)
    flipped = (
        both["is_unflippable"] & (both["flips"] > 0) & (both["action_shift_proved"].isna() | (both["length"] == 1))
    )
    for row in both[(both["eps"] <= both["eps_proved"]) & (below | flipped)].head(1).to_dict("records"):
        claim = f"a return of at least {row['least']:g}" if row["is_bound"] else "that no action can change"
        raise FalseCertificateError(
            f"A certificate is false. For {row['model']} on seed {row['seed']}, {row['attack_proved']} at eps "
            f"{format_eps(row['eps_proved'])} proves {claim}. But {row['attack']} at eps {format_eps(row['eps'])} "
            f"changed {row['flips']} actions, for a return of {row['return']:g}. So no table was written. Remove the "
            "certificate's rows from episodes.csv, and certify again. If that gives the same rows, please report it."
        )
