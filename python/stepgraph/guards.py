"""A value that a step has read from Python, which its graph has therefore frozen."""

from collections.abc import Iterable
from enum import IntEnum
from numbers import Number
from typing import Any, NamedTuple

from torch import Tensor

from stepgraph import _native

MISSING = object()


class Access(IntEnum):
    """How a value is reached from its holder. native/guards.cpp has the same numbers."""

    ITEM = 0
    INDEX = 1
    CELL = 2
    ATTRIBUTE = 3
    LENGTH = 4
    BYTES = 5
    CONTAINS = 6
    CALL = 7
    """The holder is a function, and the key its arguments."""


def read(access: Access, holder: Any, key: Any) -> Any:
    try:
        if access is Access.ITEM:
            return dict.get(holder, key, MISSING)
        if access is Access.INDEX:
            return holder[key]
        if access is Access.CELL:
            return holder.cell_contents
        if access is Access.ATTRIBUTE:
            return getattr(holder, key)
        if access is Access.CONTAINS:
            return key in holder
        if access is Access.CALL:
            return holder(*key)
        return len(holder) if access is Access.LENGTH else bytes(memoryview(holder))
    except (AttributeError, IndexError, ValueError):
        return MISSING


def is_plain(value: Any) -> bool:
    """Whether an equal value is as good as the same one."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or isinstance(value, Number | str | bytes)


class Guard(NamedTuple):
    access: Access
    holder: Any
    key: Any
    expected: Any
    name: str
    line: str

    @property
    def by_value(self) -> bool:
        return is_plain(self.expected)

    def complaint(self) -> str:
        now = read(self.access, self.holder, self.key)
        start = f"The step reads `{self.name}` at {self.line}"
        if self.key == "training":
            return (
                f"{start}, which was {self.expected} when it was compiled and is {now} now. Go "
                "back with train() or eval(), or call prepare in this mode."
            )
        if self.access is Access.CALL:
            return (
                f"The step was compiled when {self.name} was {self.expected}, and it is {now} now. "
                "Go back, or call prepare in this mode."
            )
        if isinstance(self.expected, Tensor):
            return (
                f"{start}, and that is another tensor now than when it was compiled. Pass it as an "
                "argument, or change it in place with copy_."
            )
        shown = self.by_value and self.access is not Access.BYTES and is_plain(now)
        change = f"was {self.expected!r} and is {now!r} now" if shown else "has changed"
        return (
            f"{start}, which {change}. Its host code runs only while compiling. Pass the value as "
            "a tensor, or as an argument with each of its values prepared."
        )


class Guards:
    def __init__(self, guards: Iterable[Guard] = ()) -> None:
        self.all = list(guards)
        self.native = _native.Guards(self.all)
        self.first_broken = self.native.first_broken
        """Returns its index in `all`, or -1."""
