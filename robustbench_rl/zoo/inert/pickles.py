"""An unpickler that only builds plain values. Whatever the file would import or call becomes a stand-in.

`pickletools` parses the file. The standard unpickler is not used even with a harmless `find_class`, since a
few bytes can make it allocate gigabytes, overflow the stack or hash for ever.
"""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any

MOST_OPCODES = 3_000_000

_VALUES = {"int", "int_or_bool", "float", "bytes", "bytearray", "str", "bytes_or_str"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_DICTS = {"collections.OrderedDict", "collections.defaultdict", "builtins.dict", "__builtin__.dict"}


class Malformed(Exception):
    pass


class TooComplex(Malformed):
    pass


@dataclass(eq=False, repr=False)
class StandIn:
    """A class or function by its dotted `name`; or, with `args`, what calling it would have given."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    @property
    def attributes(self) -> dict[Any, Any]:
        state = self.state[0] if isinstance(self.state, tuple) and len(self.state) == 2 else self.state
        return state if isinstance(state, dict) else {}


PERSISTENT = "persistent id"


def unpickle(stream: io.BytesIO) -> Any:
    """The next pickle in the stream. Raises Malformed."""
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MOST_OPCODES:
                raise TooComplex
            if opcode.name == "STOP":
                return machine.stack.pop()
            machine.run(opcode, argument)
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise Malformed from error
    raise Malformed


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def run(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name, stack = opcode.name, self.stack
        if name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else _key(argument)] = stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif argument is not None and len(opcode.stack_after) == 1 and opcode.stack_after[0].name in _VALUES:
            stack.append(argument)
        elif name == "MARK":
            self._below_marks.append(stack)
            self.stack = []
        elif name == "DUP":
            stack.append(stack[-1])
        elif name not in ("PROTO", "FRAME"):
            operands = self._operands(opcode)
            if (result := _apply(name, argument, operands)) is not _NOTHING:
                self.stack.append(result)

    def _operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        """Taken off the stack. Those since the last mark come as one list."""
        count, marked = len(opcode.stack_before), []
        if pickletools.markobject in opcode.stack_before:
            count, marked, self.stack = count - 2, [self.stack], self._below_marks.pop()
        return [self.stack.pop() for _ in range(count)][::-1] + marked


_NOTHING = object()


def _apply(name: str, argument: Any, operands: list[Any]) -> Any:
    match name, operands:
        case "EMPTY_LIST" | "EMPTY_SET", _:  # a set stays a list, so that nothing is hashed
            return []
        case "LIST" | "FROZENSET", [values]:
            return values
        case "TUPLE", [values]:
            return tuple(values)
        case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            return tuple(operands)
        case "EMPTY_DICT", _:
            return {}
        case "DICT", [values]:
            return _with_items({}, values)
        case "APPEND", [target, value]:
            return _extended(target, [value])
        case "APPENDS" | "ADDITEMS", [target, values]:
            return _extended(target, values)
        case "SETITEM", [target, *values]:
            return _with_items(target, values)
        case "SETITEMS", [target, values]:
            return _with_items(target, values)
        case "GLOBAL", _:
            return StandIn(argument.replace(" ", ".")[:200])
        case "STACK_GLOBAL", [str(module), str(attribute)]:
            return StandIn(f"{module[:100]}.{attribute[:100]}")
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [StandIn() as called, tuple(arguments), *_]:
            return _called(called, operands[1])
        case "INST", [arguments]:
            return StandIn(argument.replace(" ", ".")[:200], tuple(arguments))
        case "OBJ", [[StandIn() as called, *arguments]]:
            return _called(called, tuple(arguments))
        case "BUILD", [target, state]:
            if isinstance(target, StandIn):
                target.state = state
            return target
        case "BINPERSID", [("module", StandIn() as kind, *_)]:  # older torch files keep a class's source beside it
            return kind
        case "BINPERSID", [identity]:
            return StandIn(PERSISTENT, (identity,))
        case "POP" | "POP_MARK", _:
            return _NOTHING
    raise Malformed


def _called(called: StandIn, arguments: tuple[Any, ...]) -> Any:
    if called.name in _DICTS:
        return {}
    if called.name.endswith(("copyreg._reconstructor", "copy_reg._reconstructor")):
        return StandIn(arguments[0].name, ())
    return StandIn(called.name, arguments)


def _extended(target: Any, values: list[Any]) -> Any:
    (target.elements if isinstance(target, StandIn) else target).extend(values)
    return target


def _with_items(target: Any, values: list[Any]) -> Any:
    items = target.items if isinstance(target, StandIn) else target
    if not isinstance(items, dict):
        raise Malformed
    for key, value in zip(values[::2], values[1::2], strict=True):
        items[_key(key)] = value
    return target


def _key(key: Any) -> Any:
    """A key that could be slow to hash, or made to collide, is replaced by one that is not."""
    return key if isinstance(key, str) or (type(key) is int and abs(key) < 2**32) else StandIn("key")
