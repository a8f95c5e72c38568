"""Command-line flags made from the records in which settings are declared."""

import argparse
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.schema import Record
from robustbench_rl.specs.command_lines import flag

Arguments = dict[str, Any]  # only what the user gave


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self._declared: set[str] = set()

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")

    def parse(self, argv: list[str]) -> Arguments:
        arguments, extra = self.parse_known_args(argv)
        if extra:
            raise unknown("option", extra[0].split("=")[0], self._option_string_actions, f"See: {self.prog} --help")
        return vars(arguments)

    def add_record(
        self, title: str, record: type[Record], *, without: Iterable[str] = (), defaults: bool = True
    ) -> None:
        """Values stay text; the record converts and checks them."""
        group = self.add_argument_group(title)
        self._declared |= set(without)
        for name, field in record.model_fields.items():
            if name in self._declared:
                continue
            self._declared.add(name)
            kinds = [field.annotation, *get_args(field.annotation)]
            text = (field.description or "").replace("%", "%%")
            if defaults and field.default is not None and bool not in kinds:
                text += f" Default: {field.default}."
            if most := _limit(field):
                text += f" At most {most:,.0f}."
            options: dict[str, Any] = {"help": text, "metavar": "X"}
            if bool in kinds:
                options = {"help": text, "action": argparse.BooleanOptionalAction}
            elif name == "rewards":  # PPO and DQN have different choices
                options |= {"metavar": "{clip,sqrt,raw,normalise}", "type": str.lower}
            elif choices := next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), None):
                options |= {"metavar": "{" + ",".join(choices) + "}", "type": str.lower}
            elif any(get_origin(kind) is tuple for kind in kinds):
                options["nargs"] = "+"
            group.add_argument(flag(name), **options)


def _limit(field: FieldInfo) -> float | None:
    """The upper limit of a setting, for its help. The limit of 1 on a share is not worth stating."""
    inner = [
        rule
        for kind in get_args(field.annotation)
        for info in get_args(kind)[1:]
        for rule in getattr(info, "metadata", ())
    ]
    return next((most for rule in (*field.metadata, *inner) if (most := getattr(rule, "le", 0)) > 1), None)
