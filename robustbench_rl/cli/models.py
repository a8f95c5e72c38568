"""List the models that can be asked for by name."""

import fnmatch

from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.errors import unknown
from robustbench_rl.zoo.cards import read_card, zoo_cards


def configure(parser: Parser) -> None:
    parser.add_argument("pattern", nargs="?", metavar="NAME", help="A glob to list some, or a name to print its card.")


def run(arguments: Arguments) -> None:
    cards, pattern = zoo_cards(), arguments.get("pattern", "*").lower()
    if pattern in cards:
        print(cards[pattern].read_text(encoding="utf-8"), end="")
        return
    rows = [("name", "env", "agent", "weights", "description")]
    for name in fnmatch.filter(cards, pattern):
        card = read_card(cards[name])
        rows.append((name, card.env.id, card.agent, "download" if card.download else "bundled", card.description))
    if len(rows) == 1:
        raise unknown("model", pattern, cards, "See: robustbench-rl models")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
