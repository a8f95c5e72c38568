"""Tables and their notes as plain text, Markdown and LaTeX. Every name stays text."""

import re
from collections.abc import Callable, Iterable

from robustbench_rl.leaderboard.figures import TEXT_COLUMNS, Table

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}
_TO_LATEX = str.maketrans(_LATEX)


def _aligned(table: Table, escape: Callable[[str], str] = str) -> list[list[str]]:
    """The header and the body, padded: names to the left, figures to the right."""
    rows = [list(map(escape, row)) for row in (table.header, *table.body)]
    pads = [str.ljust if name in TEXT_COLUMNS else str.rjust for name in table.header]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in rows]


def as_text(tables: Iterable[Table], notes: Iterable[str]) -> str:
    blocks = ["\n".join([t.title, *(f"  {'   '.join(row)}".rstrip() for row in _aligned(t))]) for t in tables]
    return "\n\n".join([*blocks, "\n".join(notes)])


def _markdown(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text)


def as_markdown(tables: Iterable[Table], notes: Iterable[str]) -> str:
    blocks = ["# Leaderboard"]
    for table in tables:
        header, *body = _aligned(table, _markdown)
        rule = ["-" * (len(cell) - 1) + ("-" if cell.strip() in TEXT_COLUMNS else ":") for cell in header]
        blocks += [f"## {_markdown(table.title)}", "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))]
    return "\n\n".join([*blocks, *map(_markdown, notes)]) + "\n"


def _latex(text: str) -> str:
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text.translate(_TO_LATEX))


def _latex_cell(text: str) -> str:
    """The best figure among its peers is bold."""
    return rf"{{\boldmath\textbf{{{_latex(text)}}}}}" if getattr(text, "best", False) else _latex(text)


def as_latex(tables: Iterable[Table], notes: Iterable[str]) -> str:
    blocks = ["% Needs \\usepackage{booktabs}."]
    for table in tables:
        header, *body = (" & ".join(row) + r" \\" for row in _aligned(table, _latex_cell))
        layout = "".join("l" if name in TEXT_COLUMNS else "r" for name in table.header)
        opening = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(table.title)}}}",
            rf"\begin{{tabular}}{{{layout}}}",
        ]
        rules = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
        blocks.append("\n".join([*opening, *rules, r"\end{tabular}", r"\end{table}"]))
    return "\n\n".join([*blocks, *map(_latex, notes)]) + "\n"
