"""Writes the tables that the docs quote from the leaderboard and the benchmark: python results/quote.py"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from robustbench_rl.specs.cards import read_card, zoo_cards

ROOT = Path(__file__).parents[1]
HEADLINES = (
    ("pong-dqn", 10), ("pong-dqn-25", 25), ("pong-ppo-bcl", 10),
    ("roadrunner-dqn", 10), ("roadrunner-dqn-bcl", 10), ("bankheist-dqn", 10), ("bankheist-dqn-bcl", 10),
    ("freeway-dqn", 10), ("freeway-dqn-radial", 10), ("fruitbot-ppo", 10), ("fruitbot-ppo-bcl-v", 10),
    ("fruitbot-ppo-bcl-v", 20), ("hopper-ppo-wocar", 0.075), ("hopper-ppo-curriculum", 0.075),
)  # fmt: skip
HARDENED = (
    ("pong-dqn-25", 25),
    ("pong-dqn-radial", 10), ("pong-ppo-bcl", 15), ("pong-dqn-radial-at", 20), ("freeway-dqn-radial", 10),
    ("freeway-dqn-radial", 15), ("bankheist-dqn-bcl", 5), ("bankheist-dqn-bcl", 10), ("roadrunner-dqn-bcl", 5),
    ("roadrunner-dqn-bcl", 10),
)  # fmt: skip
MISSING, ATTACKED_PLAY = "not run", "attacked play"


def figure(board: pd.DataFrame, model: str, attack: str, eps: float) -> str:
    """A robot's is in the shared box, if the board has that."""
    rows = board[(board["model"] == model) & (board["attack"] == attack) & (board["eps"] == eps)]
    rows = rows.sort_values("eps_unit", key=lambda units: units == "std")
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
    yield "Agent", "eps", "Clean", "`pgd`", "`ri-fgsm`", "`standard`", "`worst`"
    for model, eps in HARDENED:
        attacked = (figure(board, model, attack, eps) for attack in ("pgd", "ri-fgsm", "standard", "worst"))
        yield f"`{model}`", str(eps), figure(board, model, "none", 0), *attacked


def published(board: pd.DataFrame) -> Iterator[Sequence[str]]:
    def theirs(value: float | None) -> str:
        return "" if value is None else f"{value:g}".replace("-", "\N{MINUS SIGN}")

    board = board[board["eps_unit"] != "shared"]
    yield "Agent", "eps", "Clean: theirs", "Ours", "Attacked: theirs", "Their adversary, here", "Our `standard`"
    for name, path in zoo_cards().items():
        if (card := read_card(path)).published:
            eps = card.eps[0] if card.eps else 10
            clean = theirs(card.published.clean), figure(board, name, "none", 0)
            adversary = figure(board, name, f"{name}-adversary", eps) if card.adversary else ""
            attacked = theirs(card.published.attacked), adversary, figure(board, name, "standard", eps)
            yield f"`{name}`", f"{eps:g}", *clean, *attacked


def hoppers(board: pd.DataFrame) -> Iterator[Sequence[str]]:
    yield "Agent", "Clean", "`pgd`", "`director`", "`beam`", "`standard`"
    for name in zoo_cards():
        if name.startswith("hopper-"):
            attacked = (figure(board, name, attack, 0.075) for attack in ("pgd", "director", "beam", "standard"))
            yield f"`{name}`", figure(board, name, "none", 0), *attacked


def timings() -> pd.DataFrame:
    """With the task `attacked play`: a large run of pgd, less the clean one."""
    rows = pd.read_csv(ROOT / "benchmarks/speed_users.csv")
    large = rows[rows["size"] == "large"].set_index(["task", "agent", "way"])[["ours", "plain"]]
    attacked = (large.loc["pgd"] - large.loc["clean"]).reset_index().assign(task=ATTACKED_PLAY)
    return pd.concat([rows, attacked], ignore_index=True).eval("ratio = plain / ours")


def speed(board: pd.DataFrame) -> Iterator[Sequence[str]]:
    def cell(rows: pd.DataFrame) -> str:
        if rows["ratio"].isna().all():
            return " / ".join(f"{seconds:.1f} s" for seconds in rows["ours"])
        return " / ".join(f"{ratio:.1f}" for ratio in rows["ratio"])

    yield (
        "Agent",
        "Through",
        "Clean",
        "`pgd`",
        "Its attacked play",
        "Beside foolbox",
        "`certify`",
        "A phase",
        "`standard`",
    )
    for (agent, way), own in timings().groupby(["agent", "way"], sort=False):
        tasks = "clean", "pgd", ATTACKED_PLAY, "certify", "phase", "standard"
        clean, pgd, attacked, *others = (own[own["task"] == task] for task in tasks)
        foolbox = pgd.dropna(subset="foolbox").eval("ratio = foolbox / ours")
        cells = map(cell, (clean, pgd, attacked, foolbox, *others))
        yield str(agent), "Python" if way == "python" else "Command", *cells


def speed_extremes(board: pd.DataFrame) -> Iterator[Sequence[str]]:
    rows = timings().dropna(subset="ratio").sort_values("ratio")
    is_attacked_play = rows["task"] == ATTACKED_PLAY
    yield "What is timed", "Worst", "Median", "Best"
    for name, own in {"Play under PGD": rows[is_attacked_play], "Whole runs": rows[~is_attacked_play]}.items():
        worst, best = (f"{row.ratio:.1f} ({row.agent}, {row.task})" for row in own.iloc[[0, -1]].itertuples())
        yield name, worst, f"{own['ratio'].median():.1f}", best


QUOTED = {
    "README.md": [headlines, speed_extremes],
    "docs/models.md": [hardened],
    "docs/published-agents.md": [published],
    "docs/continuous-control.md": [hoppers],
    "docs/performance.md": [speed],
}


def as_markdown(rows: Iterable[Sequence[str]]) -> str:
    header, *body = rows
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(row)} |" for row in body)]
    return "\n".join(lines) + "\n"


def with_tables(page: str, tables: Sequence[str]) -> str:
    before, *after = re.split(r"(?m)(?<=^<!-- results/quote.py -->\n)(?:\|.*\n)*", page)
    return before + "".join(table + text for table, text in zip(tables, after, strict=True))


def pages() -> dict[Path, str]:
    """As they should be."""
    board = pd.read_csv(ROOT / "results/leaderboard.csv").query("threat == 'linf'")
    return {
        ROOT / name: with_tables((ROOT / name).read_text("utf-8"), [as_markdown(rows(board)) for rows in tables])
        for name, tables in QUOTED.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
