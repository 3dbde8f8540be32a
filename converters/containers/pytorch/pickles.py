"""This module reads a pickle as inert data. It imports nothing and calls nothing: a call becomes a `Record`.

It does not use `pickle.Unpickler`, with which a few bytes can claim gigabytes or make a key too deep to hash.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO

MAX_STEPS = 30_000_000
"""This is enough to list half a million chunks of a distributed checkpoint."""
PERSISTENT = "a persistent id"
"""A record of this kind refers to something outside the pickle, as torch's files do to a tensor's values."""

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)


class PickleError(Exception):
    """The bytes are no pickle, or one that no writer of checkpoints makes."""


@dataclass(frozen=True, slots=True)
class Name:
    """A name is the dotted path of a class, function or constant, such as `torch.float32`."""

    path: str


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """A record stands for the object that a call of `kind` would have made."""

    kind: str
    arguments: Any
    state: Any = None
    """For most classes this is a dict of the object's attributes."""
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Key:
    """This wraps a key of a dict that cannot be hashed safely, such as a tuple of tuples."""

    value: Any


def describe(value: object) -> str:
    """Say what a value is without printing it, since a small pickle can hold one whose text has no end."""
    if isinstance(value, Record | Name):
        return ascii(value.kind if isinstance(value, Record) else value.path)[1:-1][:100]
    return f"a {type(value).__name__}"


def read_pickle(stream: BinaryIO, references: list[Record] | None = None) -> Any:
    """Read one pickle from a stream in memory, and add its persistent ids to `references`.

    Sets become lists, and an `OrderedDict` a dict. The result may contain itself, or one value very many times.
    """
    try:
        return _run(stream, [] if references is None else references)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise PickleError(f"{error!s:.100}") from None


def _run(stream: BinaryIO, references: list[Record]) -> Any:
    stack: list[Any] = []
    below: list[list[Any]] = []  # A mark sets the stack aside, until a step takes all that came after the mark.
    memo: dict[Any, Any] = {}
    for _, (opcode, argument, _) in zip(range(MAX_STEPS), pickletools.genops(stream), strict=False):
        match step := opcode.name:
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[argument])
            case _ if step in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MARK":
                below.append(stack)
                stack = []
            case _ if step in _CONSTANTS:
                stack.append(_CONSTANTS[step])
            case "TUPLE" | "FROZENSET" | "SETITEMS" | "APPENDS" | "ADDITEMS" | "POP_MARK":
                marked, stack = stack, below.pop()
                _use_marked(step, marked, stack)
            case "BINPERSID":
                references.append(Record(PERSISTENT, stack.pop()))
                stack.append(references[-1])
            case "STOP":
                return stack.pop()
            case _:
                _use_top(step, argument, stack)
    raise PickleError(f"it has more than {MAX_STEPS:,} steps")


def _use_marked(step: str, values: list[Any], stack: list[Any]) -> None:
    match step:
        case "TUPLE":
            stack.append(tuple(values))
        case "FROZENSET":
            stack.append(values)
        case "SETITEMS":
            items = stack[-1].items if isinstance(stack[-1], Record) else stack[-1]
            items.update(zip(map(_as_key, values[::2]), values[1::2], strict=True))
        case "APPENDS" | "ADDITEMS":
            (stack[-1].elements if isinstance(stack[-1], Record) else stack[-1]).extend(values)


def _use_top(step: str, argument: Any, stack: list[Any]) -> None:
    match step:
        case "EMPTY_DICT":
            stack.append({})
        case "EMPTY_LIST" | "EMPTY_SET":
            stack.append([])
        case "TUPLE1" | "TUPLE2" | "TUPLE3":
            stack.append(tuple(_take(stack, int(step[-1]))))
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
            called, arguments, *_ = _take(stack, 3 if step == "NEWOBJ_EX" else 2)
            kind = called.path if isinstance(called, Name) else "the result of a call"
            stack.append({} if kind == "collections.OrderedDict" and arguments == () else Record(kind, arguments))
        case "BUILD":
            state = stack.pop()
            if not isinstance(stack[-1], dict):  # The attributes of a state dict are only its modules' versions.
                stack[-1].state = state
        case "SETITEM":
            _use_marked("SETITEMS", _take(stack, 2), stack)
        case "APPEND":
            _use_marked("APPENDS", _take(stack, 1), stack)
        case "GLOBAL":
            stack.append(Name(argument.replace(" ", ".")))
        case "STACK_GLOBAL":
            stack.append(Name(".".join(part[:200] for part in _take(stack, 2))))
        case "POP":
            stack.pop()
        case "PROTO" | "FRAME":
            pass
        case _:
            raise PickleError(f"it has the step {step}")


def _take(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _as_key(value: Any) -> Any:
    # Large integers are wrapped too, since they can be chosen to share one hash.
    plain = isinstance(value, str | bytes | Record | Name | None) or (isinstance(value, int) and abs(value) < 2**60)
    return value if plain else Key(value)
