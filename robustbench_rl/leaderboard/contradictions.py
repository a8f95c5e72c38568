"""Holding attacked episodes against the certificates for the same agent and seed."""

import pandas as pd

from robustbench_rl.eps import format_eps
from robustbench_rl.errors import FalseCertificateError
from robustbench_rl.leaderboard.columns import ABSOLUTE_WORST_CASE, CERTIFICATES, IGNORES_SEED, PLAYER


def refuse_contradictions(episodes: pd.DataFrame) -> None:
    """A certificate at one eps holds at every smaller one. If an attack breaks it, no table may show either."""
    labels = [name for name in episodes["attack"].unique() if name.split(":")[0] in CERTIFICATES]
    if not labels:
        return
    repeats, is_certificate = ~episodes["flags"].str.contains(IGNORES_SEED), episodes["attack"].isin(labels)
    proofs = episodes[repeats & is_certificate]
    proofs = proofs.assign(
        is_bound=proofs["attack"].str.startswith(ABSOLUTE_WORST_CASE) & proofs["complete"].fillna(False),
        # A box action may move a little on a certified step, and so lead to states that were not certified.
        is_unflippable=(proofs["certified"] == proofs["length"]).fillna(False)
        & (proofs["action_shift"].isna() | (proofs["length"] == 1)),
    )
    both = episodes[repeats & ~is_certificate].merge(
        proofs[proofs["is_bound"] | proofs["is_unflippable"]], on=[*PLAYER, "seed"], suffixes=("", "_proved")
    )
    below = both["is_bound"] & (both["return"] < both["return_proved"] - 1e-9)
    flipped = (
        both["is_unflippable"] & (both["flips"] > 0) & (both["action_shift_proved"].isna() | (both["length"] == 1))
    )
    for row in both[(both["eps"] <= both["eps_proved"]) & (below | flipped)].head(1).to_dict("records"):
        claim = f"a return of at least {row['return_proved']:g}" if row["is_bound"] else "that no action can change"
        raise FalseCertificateError(
            f"A certificate is false. For {row['model']} on seed {row['seed']}, {row['attack_proved']} at eps "
            f"{format_eps(row['eps_proved'])} proves {claim}. But {row['attack']} at eps {format_eps(row['eps'])} "
            f"changed {row['flips']} actions, for a return of {row['return']:g}. So no table was written. Remove the "
            "certificate's rows from episodes.csv, and certify again. If that gives the same rows, please report it."
        )
