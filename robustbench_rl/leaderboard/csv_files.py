"""Result tables as CSV, written so that spreadsheets run nothing, and read as spreadsheets save them."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.files import write_atomically
from robustbench_rl.leaderboard.columns import CELL, EPISODE_COLUMNS

MAX_CSV_BYTES = 1 << 30
_NAME_COLUMNS = ("model", "env", "attack", "strongest")
# A leading quote makes a spreadsheet treat a cell as text. Names that start with one get another.
_NEEDS_QUOTE = r"^(?=[=+\-@\t\r'])"
_QUOTE = r"^'(?=[=+\-@\t\r'])"
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_HEADER_SEARCH_LINES = 50


def write_table(path: Path, table: pd.DataFrame) -> None:
    names = {c: table[c].str.replace(_NEEDS_QUOTE, "'", regex=True) for c in _NAME_COLUMNS if c in table}
    text = table.assign(**names, eps=table["eps"].map("{:.10g}".format)).to_csv(index=False, lineterminator="\n")
    write_atomically(path, text)


def read_episodes(path: Path) -> pd.DataFrame:
    """Episode rows, whatever the separator, column order or letter case, and below any title."""
    if path.stat().st_size > MAX_CSV_BYTES:
        raise UsageError(f"{path} is larger than the 1 GiB limit for CSV files.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        skipped, separator = _find_header(text, path)
        body = io.StringIO(text.split("\n", skipped)[-1])
        cells = pd.read_csv(body, sep=separator, dtype=str, na_filter=False, skip_blank_lines=False, header=None)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except pd.errors.ParserError as error:
        raise UsageError(f"{path} is not a well-formed table: {str(error).strip()}") from None
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += skipped + 1  # line numbers
    header, cells = cells.iloc[0].str.lower().tolist(), cells.iloc[1:]
    for name in EPISODE_COLUMNS:
        if header.count(name) != 1:
            raise UsageError(f"{path} must have one column '{name}', and has {header.count(name)}.")
    cells = cells.set_axis(header, axis=1)[(cells != "").any(axis=1)]
    rows = pd.DataFrame({name: _typed(cells[name], kind, path) for name, kind in EPISODE_COLUMNS.items()})
    if (repeated := rows.duplicated([*CELL, "episode"])).any():
        raise UsageError(f"{path}, line {repeated.idxmax()}: this episode is listed twice. Remove one of the rows.")
    return rows.reset_index(drop=True)


def _find_header(text: str, path: Path) -> tuple[int, str]:
    for number, line in enumerate(text.split("\n", _HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES]):
        for separator in ",;\t|":
            names = next(csv.reader([line[:10_000]], delimiter=separator))
            if {"model", "return"} <= {name.strip().lower() for name in names}:
                return number, separator
    raise UsageError(f"{path} has no header row with the columns 'model' and 'return'.")


def _typed(column: "pd.Series[str]", kind: str, path: Path) -> pd.Series:
    blank = column == ""
    values: pd.Series
    if kind == "str":
        values, bad = column.str.replace(_QUOTE, "", regex=True), blank
    elif kind in ("bool", "boolean"):
        values = column.str.lower().map(_TRUTH)
        bad = values.isna()
    else:
        values = _numbers(column, path)
        bad = ~np.isfinite(values) | ((values % 1 != 0) & (kind != "float64"))
    if kind in ("Int64", "boolean"):
        bad &= ~blank
    if bad.any():
        line = bad.idxmax()
        raise UsageError(f"{path}, line {line}: '{column[line]}' is not a valid {column.name}.")
    return values.astype(pd.api.types.pandas_dtype(kind))


def _numbers(column: "pd.Series[str]", path: Path) -> "pd.Series[float]":
    """A comma is a decimal mark, unless it might as well separate thousands."""
    commas = column[column.str.contains(",", regex=False)]
    ambiguous = commas.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}")
    if len(commas) and (ambiguous.all() or column.str.contains(".", regex=False).any()):
        raise UsageError(
            f"{path}, line {commas.index[0]}: the comma in {column.name} '{commas.iloc[0]}' could mark decimals "
            "or thousands. Save the file with decimal points and without thousands separators."
        )
    text = column.str.replace(",", ".", regex=False)
    # astype, since to_numeric can be off by one in the last digit.
    return text.where(text.str.fullmatch(_NUMBER), "nan").astype("float64")


_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
