"""Result tables as CSV, written so that spreadsheets run nothing, and read as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from robustbench_rl.errors import UsageError
from robustbench_rl.files import write_atomically
from robustbench_rl.results.schema import EPISODE_COLUMNS, EPISODE_DEFAULTS, ROW, UNITS, UNKNOWN
from robustbench_rl.specs.catalogue import LINF, THREATS
from robustbench_rl.specs.threats import name_of

MAX_CSV_BYTES = 1 << 30
_NAME_COLUMNS = (
    "model", "env", "attack", "strongest", "flags", "trace", "game", "protocol", "attacks", "group", "name", "envs",
    "threat", "aids", "a", "b",
)  # fmt: skip
# A leading quote makes a spreadsheet treat a cell as text. Names that start with one get another.
_NEEDS_QUOTE = r"^(?=[=+\-@\t\r'])"
_QUOTE = r"^'(?=[=+\-@\t\r'])"
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_HEADER_SEARCH_LINES = 50
_FIGURES = {name: EPISODE_COLUMNS[name] for name in ROW} | {
    "mean": "float64",
    "sem": "Float64",
    "episodes": "int64",
    "certified_rate": "Float64",
    "cohort": "str",
    "seeds": "str",
    "attacks": "str",
    "eps_reached": "Float64",
}


def write_table(path: Path, table: pd.DataFrame) -> None:
    names = {c: table[c].str.replace(_NEEDS_QUOTE, "'", regex=True) for c in _NAME_COLUMNS if c in table}
    eps = {"eps": table["eps"].map("{:.10g}".format, na_action="ignore")}
    write_atomically(path, table.assign(**names, **eps).to_csv(index=False, lineterminator="\n"))


def holds_episodes(path: Path) -> bool:
    """Whether the file is like episodes.csv, not like leaderboard.csv."""
    with _reading(path):
        return "return" in _find_header(path)[2]


def read_episodes(path: Path) -> pd.DataFrame:
    if not holds_episodes(path):
        raise UsageError(f"{path} holds means, not episodes. Give the episodes.csv that it was made from.")
    rows = _read(path, EPISODE_COLUMNS, EPISODE_DEFAULTS)
    for key in ("episode", "seed"):
        _refuse_repeats(rows, [*ROW, key], path, key)
    for name, least in {"eps": 0, "episode": 0, "length": 1, "flips": 0}.items():
        if (low := rows[name] < least).any():
            raise UsageError(f"{path}, line {low.idxmax()}: {name} must be at least {least}.")
    rows["eps_unit"] = (
        rows["eps_unit"].str.lower().str.replace(r"[.,]0+$", "", regex=True)
    )  # 255 may be shown as 255.00
    if (strange := ~rows["eps_unit"].isin(UNITS)).any():
        raise UsageError(f"{path}, line {strange.idxmax()}: eps_unit must be one of {', '.join(UNITS)}.")
    return rows.reset_index(drop=True)


def read_figures(path: Path) -> pd.DataFrame:
    """What a comparison needs from a leaderboard.csv."""
    may_be_blank = dict.fromkeys(("certified_rate", "cohort", "seeds", "attacks", "eps_reached"), "")
    rows = _read(path, _FIGURES, {"protocol": UNKNOWN, "threat": LINF, **may_be_blank})
    _refuse_repeats(rows, ROW, path, "row")
    return rows.astype({"sem": "float64", "certified_rate": "float64", "eps_reached": "float64"}).reset_index(drop=True)


def _refuse_repeats(rows: pd.DataFrame, key: list[str], path: Path, what: str) -> None:
    if (repeated := rows.duplicated(key)).any():
        raise UsageError(f"{path}, line {repeated.idxmax()}: this {what} is listed twice. Remove one of the rows.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > MAX_CSV_BYTES:
            raise UsageError(f"{path} is larger than the 1 GiB limit for CSV files.")
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise UsageError(f"{path} is not a well-formed table: {str(error).strip()}") from None


def _read(path: Path, kinds: Mapping[str, str], defaults: Mapping[str, str]) -> pd.DataFrame:
    """Rows by line number, whatever the separator, column order or letter case, and below any title."""
    with _reading(path):
        skipped, separator, header = _find_header(path)
        with path.open(encoding="utf-8-sig") as file:
            for _ in range(skipped):
                file.readline()
            cells = pd.read_csv(file, sep=separator, dtype=object, na_filter=False, skip_blank_lines=False, header=None)
    cells.index += skipped + 1
    cells = cells.iloc[1:].set_axis(header, axis=1)
    for name in kinds:
        if header.count(name) > 1 or not (name in header or name in defaults):
            raise UsageError(f"{path} must have one column '{name}', and has {header.count(name)}.")
    unnamed = cells[~cells["model"].fillna("").str.strip().astype(bool)]
    blank = unnamed.fillna("").map(str.strip).eq("").all(axis=1)
    cells = cells.drop(blank.index[blank]).assign(
        **{name: text for name, text in defaults.items() if name not in header}
    )
    rows = pd.DataFrame({name: _typed(cells[name], kind, path) for name, kind in kinds.items()})
    ours = {name: name.lower() for name in rows["threat"].unique() if name_of(name.lower()) in THREATS}
    return rows.assign(threat=rows["threat"].replace(ours))


def _find_header(path: Path) -> tuple[int, str, list[str]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(islice(iter(lambda: file.readline(100_000), ""), _HEADER_SEARCH_LINES)):
            for separator in ",;\t|":
                cells = next(csv.reader([line], delimiter=separator))
                names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in cells]
                if "model" in names and {"return", "mean"} & set(names):
                    return number, separator, names
    raise UsageError(f"{path} has no header row with the columns 'model' and 'return'.")


def _typed(cells: pd.Series, kind: str, path: Path) -> pd.Series:
    """Convert a column to its type. Each distinct text is converted once, and an error names its first line."""
    codes, texts = pd.factorize(cells.fillna(""))
    lines = cells.index[np.unique(codes, return_index=True)[1]]
    column = pd.Series(texts, index=lines, dtype="str", name=cells.name).str.strip()
    blank = column == ""
    values: pd.Series
    if kind == "str":
        values, bad = column.str.replace(_QUOTE, "", regex=True), blank | column.str.contains(r"[\x00-\x1f\x7f]")
    elif kind in ("bool", "boolean"):
        values = column.str.lower().map(_TRUTH)
        bad = values.isna()
    else:
        values = _numbers(column, path)
        bad = ~np.isfinite(values) | (((values % 1 != 0) | (values.abs() > 2**53)) & (kind.lower() == "int64"))
    if kind in ("Int64", "Float64", "boolean") or column.name in ("flags", "cohort", "seeds", "attacks"):
        bad &= ~blank
    if bad.any():
        line = bad.idxmax()
        raise UsageError(f"{path}, line {line}: {column[line][:80]!r} is not a valid {column.name}.")
    return values.astype(pd.api.types.pandas_dtype(kind)).iloc[codes].set_axis(cells.index)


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
