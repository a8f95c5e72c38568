"""Writes the tables that the README and the docs quote from the published leaderboard: python results/quote.py"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from robustbench_rl.results_api import merge_results
from robustbench_rl.specs.cards import read_card, zoo_cards

ROOT = Path(__file__).parents[1]
HEADLINES = (
    ("pong-dqn", 10), ("pong-dqn-radial", 10), ("pong-dqn-radial-at", 10), ("pong-dqn-radial-at", 20),
    ("pong-ppo-bcl", 15), ("pong-sticky", 10), ("pong-sticky-robust", 10), ("fruitbot-ppo", 10),
    ("fruitbot-ppo-bcl-v", 10), ("fruitbot-ppo-bcl-v", 20), ("hopper-ppo-wocar", 0.075),
    ("hopper-ppo-bcl", 0.075), ("catch-dqn", 10), ("catch-dqn-bcl", 25),
)  # fmt: skip
HARDENED = (("pong-dqn-radial", 10), ("pong-ppo-bcl", 15), ("pong-dqn-radial-at", 20))
MISSING = "not run"


def figure(board: pd.DataFrame, model: str, attack: str, eps: float) -> str:
    rows = board[(board["model"] == model) & (board["attack"] == attack) & (board["eps"] == eps)]
    if rows.empty:
        return MISSING
    mean, sem, episodes = rows.iloc[0][["mean", "sem", "episodes"]]
    best = board.loc[board["env"] == rows["env"].iloc[0], "mean"].abs().max()
    digits = 0 if best >= 100 else 1 if best > 1 else 2
    text = f"{mean:.{digits}f}" + f" ± {sem:.{digits}f}" * bool(sem) + f" ({episodes} episodes)" * bool(episodes < 20)
    return text.replace("-", "\N{MINUS SIGN}")


def headlines(board: pd.DataFrame) -> Iterator[Sequence[str]]:
    yield "Agent", "eps", "Clean", "PGD", "`standard`"
    for model, eps in HEADLINES:
        attacked = (figure(board, model, attack, eps) for attack in ("pgd", "standard"))
        yield f"`{model}`", str(eps), figure(board, model, "none", 0), *attacked


def hardened(board: pd.DataFrame) -> Iterator[Sequence[str]]:
    sources = {"pgd": board, "ri-fgsm": merge_results([ROOT / "results/ri-fgsm"]), "standard": board}
    yield "Agent", "eps", "Clean", "`pgd`", "`ri-fgsm`", "`standard`"
    for model, eps in HARDENED:
        attacked = (figure(source, model, attack, eps) for attack, source in sources.items())
        yield f"`{model}`", str(eps), figure(board, model, "none", 0), *attacked


def published(board: pd.DataFrame) -> Iterator[Sequence[str]]:
    def theirs(value: float | None) -> str:
        return "" if value is None else f"{value:g}".replace("-", "\N{MINUS SIGN}")

    adversaries = merge_results([ROOT / "results/adversaries"])
    yield "Agent", "eps", "Clean: theirs", "Ours", "Attacked: theirs", "Their adversary, here", "Our `standard`"
    for name, path in zoo_cards().items():
        if (card := read_card(path)).published:
            eps = card.eps[0] if card.eps else 10
            clean = theirs(card.published.clean), figure(board, name, "none", 0)
            adversary = figure(adversaries, name, f"{name}-adversary", eps) if card.adversary else ""
            attacked = theirs(card.published.attacked), adversary, figure(board, name, "standard", eps)
            yield f"`{name}`", f"{eps:g}", *clean, *attacked


def hoppers(board: pd.DataFrame) -> Iterator[Sequence[str]]:
    yield "Agent", "Clean", "`pgd`", "`director`"
    for name in zoo_cards():
        if name.startswith("hopper-"):
            attacked = (figure(board, name, attack, 0.075) for attack in ("pgd", "director"))
            yield f"`{name}`", figure(board, name, "none", 0), *attacked


QUOTED = {
    "README.md": headlines,
    "docs/models.md": hardened,
    "docs/published-agents.md": published,
    "docs/continuous-control.md": hoppers,
}


def with_table(page: str, rows: Iterable[Sequence[str]]) -> str:
    header, *body = rows
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(row)} |" for row in body)]
    text, count = re.subn(
        r"(?m)^(<!-- results/quote.py -->\n)(\|.*\n)*", lambda found: found[1] + "\n".join(lines) + "\n", page
    )
    assert count == 1
    return text


def pages() -> dict[Path, str]:
    """As they should be."""
    board = pd.read_csv(ROOT / "results/leaderboard.csv")
    return {ROOT / name: with_table((ROOT / name).read_text("utf-8"), rows(board)) for name, rows in QUOTED.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
