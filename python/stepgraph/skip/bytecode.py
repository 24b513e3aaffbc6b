"""What a proof has to know of a function's instructions."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

BY_GIVEN_NAME = {"__getattr__", "__getattribute__", "__setattr__", "__delattr__"}


@lru_cache(maxsize=8192)
def instructions_of(code: CodeType) -> list[tuple[range, dis.Instruction]]:
    """Each with the offsets of itself and its prefixes."""
    found, start = [], None
    for each in dis.get_instructions(code):
        start = each.offset if start is None else start
        if each.opname != "EXTENDED_ARG":
            found.append((range(start, each.offset + 1), each))
            start = None
    return found


def nested_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_in(constant)


def texts_in(constants: tuple[Any, ...]) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple):
            yield from texts_in(each)


def line_of(code: CodeType, instruction: dis.Instruction | None = None) -> str:
    positions = getattr(instruction, "positions", None)
    return f"{code.co_filename}:{positions.lineno if positions else code.co_firstlineno}"


def takes_one_entry(code: CodeType, around: list[dis.Instruction]) -> bool:
    """Of the `__dict__` that the third instruction loads: one named by a constant or attribute."""
    match [each.opname for each in around]:
        case ["LOAD_CONST", _, _, "CONTAINS_OP", _]:
            return True
        case [_, _, _, "LOAD_CONST", "BINARY_SUBSCR" | "STORE_SUBSCR"]:
            return True
        case [_, _, _, "LOAD_ATTR", "LOAD_CONST"] if around[3].argval == "get":
            return True
    return code.co_name in BY_GIVEN_NAME


@lru_cache(maxsize=8192)
def whole_dict_loads(code: CodeType) -> dict[int, str | None]:
    """By offset, the loads of `x.__dict__` that may use any entry, with `x` if it is a variable."""
    listed = [each for _, each in instructions_of(code)]
    found: dict[int, str | None] = {}
    for index, (offsets, each) in enumerate(instructions_of(code)):
        if each.opname != "LOAD_ATTR" or each.argval != "__dict__":
            continue
        if not takes_one_entry(code, listed[max(index - 2, 0) : index + 3]):
            before = listed[index - 1]
            is_variable = before.opname in ("LOAD_FAST", "LOAD_DEREF") and not each.is_jump_target
            found |= dict.fromkeys(offsets, before.argval if is_variable else None)
    return found


def passes_one_argument(code: CodeType, offset: int) -> bool:
    """Of the call at this offset."""
    return code.co_code[offset : offset + 2] == bytes((dis.opmap["CALL"], 1))
