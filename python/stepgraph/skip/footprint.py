"""Watches one run of host code: which instructions ran, and whether it called anything harmful."""

import builtins
import copyreg
import gc
import inspect
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from stepgraph import torch_compat
from stepgraph.skip import sharding
from stepgraph.skip.bytecode import passes_one_argument, whole_dict_loads
from stepgraph.skip.harmless import defining_class, is_harmless_call, members
from stepgraph.sources import locate

BY_NAME = "getattr", "hasattr", "setattr", "delattr"
SLOTS_BY_NAME = {"__getattribute__", "__setattr__", "__delattr__"}
TRUSTED = (
    *(
        f"{Path(__file__).parents[1]}/{name}"
        for name in ("follow/", "skip/", "compiled_step.py", "parts.py")
    ),
    torch_compat.OPERATORS_FILE,
    typing.__file__,
)

ASKING_DRIVER = {
    getattr(torch.cuda, name).__code__
    for name in ("is_available", "is_bf16_supported", "device_count", "get_device_capability")
}

ANNOTATIONS = inspect.get_annotations.__code__
"""Part of `inspect.signature`. It uses a function's globals only in `eval`, which is harmful."""

monitoring: Any = getattr(sys, "monitoring", None)
_one_at_a_time = threading.RLock()  # the release of a plain one would run the tape
_watches: list["Watch"] = []


class Unprovable(Exception):  # noqa: N818
    def __init__(self, what: str, advice: str = "", line: str = "") -> None:
        self.what, self.advice, self.line = what, advice, line


def is_trusted(filename: str) -> bool:
    """Code whose only effects are on the follower."""
    return filename.startswith(TRUSTED)


class Footprint:
    def __init__(self) -> None:
        self.ran: dict[CodeType, set[int]] = {}
        """The offsets of the instructions."""
        self.names: set[str] = set()
        """Attributes that were asked for by a computed name."""
        self.whole: set[int] = set()
        """Objects of which any attribute may have been used."""
        self.takes_any_name = False
        """The same, of an object that is not known."""
        self.entered: set[Callable[..., Any]] = set()
        """Functions that trusted code, or Python itself, has called."""
        self.applies_functions = False
        """It called an autograd function that is written in Python."""
        self.has_shards = False
        """It ran FSDP2's or DTensor's code, which is not among the instructions."""
        self.harm: Unprovable | None = None

    def covers(self, other: "Footprint", objects: Any) -> bool:
        return (
            other.names <= self.names
            and other.has_shards <= self.has_shards
            and other.takes_any_name <= self.takes_any_name
            and all(offsets <= self.ran.get(code, set()) for code, offsets in other.ran.items())
            and all(each in self.whole or each not in objects for each in other.whole)
        )

    def note_call(self, called: Any, first: Any) -> None:
        name = getattr(called, "__name__", None) if type(called) in NAMED else None
        if called is vars or (
            name in SLOTS_BY_NAME and type(called) is types.WrapperDescriptorType
        ):
            self.whole.add(id(first))
        elif name in SLOTS_BY_NAME and isinstance(first, str):
            self.names.add(first)
        elif name == "__reduce_ex__":  # as `copy` calls it
            owner = getattr(called, "__self__", first)
            if defining_class(type(owner), name) is object:
                self.whole.add(id(owner))
                self.entered.update(members(copyreg, "__newobj__ __newobj_ex__ _slotnames"))
                return
        self.applies_functions |= name == "apply"
        culprit = None if is_harmless_call(called, first) else called
        if culprit is not None:
            shown = getattr(culprit, "__qualname__", type(culprit).__qualname__)
            self.harm = Unprovable(f"the call of {shown}", "Move it out of the step.", locate())


NAMED = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)


@cache
def tool() -> int | None:
    """None before Python 3.12, and where other tools have taken all places."""
    free = [each for each in (4, 3) if monitoring and monitoring.get_tool(each) is None]
    if free:
        monitoring.use_tool_id(free[0], "stepgraph")
    return free[0] if free else None


def is_busy() -> bool:
    return tool() is None or bool(_watches)


class Watch:
    """It ends at the first harmful call.

    The garbage collector waits for it, since the finalizers that it runs are not the step's code.
    """

    def __init__(self) -> None:
        self.footprint = Footprint()
        self._thread = threading.get_ident()
        self._originals = {name: getattr(builtins, name) for name in BY_NAME}
        self._in_callback = self._asks_driver = self._holds_collector = False

    def run(self, function: Callable[..., Any], arguments: Any, options: Any) -> Any:
        if not _one_at_a_time.acquire(blocking=False):
            self.footprint.harm = Unprovable("another thread's proof")
            return function(*arguments, **options)
        _watches.append(self)
        events = monitoring.events
        self.footprint.note_call(function, None)
        try:
            if not self.footprint.harm:
                self._holds_collector = gc.isenabled()
                gc.disable()
                vars(builtins).update(
                    {name: self._noting(each) for name, each in self._originals.items()}
                )
                monitoring.register_callback(tool(), events.INSTRUCTION, self._on_instruction)
                monitoring.register_callback(tool(), events.CALL, self._on_call)
                monitoring.restart_events()
                monitoring.set_events(tool(), events.INSTRUCTION | events.CALL)
            return function(*arguments, **options)
        finally:
            self._stop()
            for event in (events.INSTRUCTION, events.CALL):
                monitoring.register_callback(tool(), event, None)
            _watches.pop()
            _one_at_a_time.release()

    def _stop(self) -> None:
        monitoring.set_events(tool(), 0)
        vars(builtins).update(self._originals)
        if self._holds_collector:
            self._holds_collector = False
            gc.enable()

    def _noting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(holder: Any, name: str, /, *more: Any) -> Any:
            if (
                threading.get_ident() == self._thread
                and not self._in_callback
                and isinstance(name, str)
                and (name != "__globals__" or sys._getframe(1).f_code is not ANNOTATIONS)
            ):
                self.footprint.names.add(name)
            return original(holder, name, *more)

        return call

    def _looks_away(self) -> bool:
        """On another thread, for sharding, and while torch asks the driver what cannot change."""
        if threading.get_ident() != self._thread:
            return True
        if self.footprint.has_shards and sharding.serves_sharding(sys._getframe(2)):
            return True
        frame = sys._getframe() if self._asks_driver else None
        while frame is not None and frame.f_code not in ASKING_DRIVER:
            frame = frame.f_back
        self._asks_driver = frame is not None
        return self._asks_driver

    def _on_instruction(self, code: CodeType, offset: int) -> Any:
        if sharding.is_sharding(code.co_filename):
            self.footprint.has_shards = True
            return monitoring.DISABLE
        if self._looks_away():
            return None
        if is_trusted(code.co_filename):
            return monitoring.DISABLE
        self.footprint.ran.setdefault(code, set()).add(offset)
        if "__dict__" not in code.co_names or offset not in whole_dict_loads(code):
            return monitoring.DISABLE
        if (variable := whole_dict_loads(code)[offset]) is None:
            self.footprint.takes_any_name = True
        else:
            self.footprint.whole.add(id(sys._getframe(1).f_locals[variable]))
        return None

    def _on_call(self, code: CodeType, offset: int, called: Any, first: Any) -> Any:
        if sharding.is_sharding(code.co_filename):
            return monitoring.DISABLE
        if self._looks_away():
            return None
        is_python = type(called) is types.FunctionType
        if is_trusted(code.co_filename):
            if is_python and not is_trusted(called.__code__.co_filename) and not called.__closure__:
                self.footprint.entered.add(called)
            return monitoring.DISABLE
        if is_python:
            self._asks_driver = called.__code__ in ASKING_DRIVER
            return None
        if called is weakref.ref and passes_one_argument(code, offset):  # and so no callback
            return None
        self._in_callback = True
        try:
            self.footprint.note_call(called, first)
        finally:
            self._in_callback = False
        if self.footprint.harm:
            self._stop()
        return None
