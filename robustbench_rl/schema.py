"""Validated records (cards, suites, recipes, settings) and their TOML files."""

import re
import reprlib
import tomllib
from collections.abc import Mapping
from importlib import resources
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from robustbench_rl.errors import UsageError, unknown

MAX_TOML_BYTES = 1 << 20
MAX_TOML_DEPTH = 32
_TEXT_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\Z)|\'{3}.*?(?:\'{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?|\'[^\'\n]*\'?|#[^\n]*''', re.DOTALL
)

# Sizes, each with a limit far above real use. docs/evaluating.md lists them.
UpToAThousand = Annotated[int, Field(ge=1, le=1_000)]
UpToTenThousand = Annotated[int, Field(ge=1, le=10_000)]
UpToAMillion = Annotated[int, Field(ge=1, le=10**6)]
UpToABillion = Annotated[int, Field(ge=1, le=10**9)]
UpToATrillion = Annotated[int, Field(ge=1, le=10**12)]


class Record(BaseModel):
    """An immutable record that refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        populate_by_name=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate what a user wrote. `source` says where, for the error message."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            problems = sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden")
            raise UsageError(f"{source}: {cls._explain(problems[0])}") from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            return str(unknown("key", key, cls._keys_beside(problem["loc"]), "Remove or rename it."))
        if problem["type"] == "missing":
            return f"'{key}' is missing."
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        return f"{key} = {reprlib.repr(problem['input'])} is not valid. {problem['msg']}."

    @classmethod
    def _keys_beside(cls, location: tuple[Any, ...]) -> list[str]:
        if len(location) == 1:
            return [field.alias or name for name, field in cls.model_fields.items()]
        field = cls.model_fields.get(location[0])
        inner = getattr(field and field.annotation, "_keys_beside", None)
        return [f"{location[0]}.{key}" for key in inner(location[1:])] if inner else []

    def plain(self) -> dict[str, Any]:
        """The record as JSON and TOML can hold it."""
        return self.model_dump(mode="json", exclude_none=True, by_alias=True)


def take(arguments: dict[str, Any], record: type[Record]) -> dict[str, Any]:
    """Remove and return the arguments that belong to `record`."""
    return {name: arguments.pop(name) for name in list(arguments) if name in record.model_fields}


def read_toml(path: Path, names_in: str = "") -> dict[str, Any]:
    """Read a TOML file, with its keys in lower case. Those of the table `names_in` are names, and stay as they are."""
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise UsageError(f"{path} is larger than the 1 MiB limit for TOML files.")
        text = path.read_text(encoding="utf-8-sig")
        if _depth(text) > MAX_TOML_DEPTH:
            raise UsageError(f"{path} nests its keys or brackets past the limit of {MAX_TOML_DEPTH} levels.")
        values: dict[str, Any] = _lower_keys(as_typed := tomllib.loads(text), path)
        for key, table in as_typed.items():
            if names_in and key.lower() == names_in and isinstance(table, dict):
                values[names_in] = {name: _lower_keys(item, path) for name, item in table.items()}
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:  # TOMLDecodeError, or a number with too many digits
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    return values


def _depth(toml: str) -> int:
    """How deeply brackets or dotted keys nest. The parser takes gigabytes for a long dotted key."""
    bare = _TEXT_OR_COMMENT.sub("", toml)
    brackets = accumulate(1 if character in "[{" else -1 for character in re.findall(r"[][{}]", bare))
    return max(0, *brackets, *(piece.count(".") for piece in re.split(r"[=,\n]", bare)))


def bundled_files(package: str, folder: str = "") -> dict[str, Path]:
    """The TOML files that ship as `robustbench_rl.bundled_<package>`, by name."""
    root = Path(str(resources.files(f"robustbench_rl.bundled_{package}")), folder)
    return dict(sorted((path.stem, path) for path in root.glob("*.toml")))


def _lower_keys(value: Any, path: Path) -> Any:
    if isinstance(value, list):
        return [_lower_keys(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    lowered = {}
    for key, item in value.items():
        name = key.lower().replace("-", "_")
        if name in lowered:
            raise UsageError(f"{path} gives '{name}' twice. Keep one.")
        lowered[name] = _lower_keys(item, path)
    return lowered


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> list[str]:
    """One phrase for each key whose value differs, such as `seed was 0, now 1`."""
    found = []
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            found += differences(before, after, f"{prefix}{key}.")
        elif before != after:
            was, now = ("unset" if value is None else value for value in (before, after))
            found.append(f"{prefix}{key} was {was}, now {now}")
    return found
