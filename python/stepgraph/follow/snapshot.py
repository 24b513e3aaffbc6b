"""Copies the variables and containers that a step can reach, to put them back after a rehearsal."""

import builtins
import collections
import ctypes
import functools
import gc
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from stepgraph.errors import CompileError
from stepgraph.skip.bytecode import nested_in
from stepgraph.skip.harmless import CONSTANTS
from stepgraph.skip.reach import MISSING, WRAPPERS
from stepgraph.sources import Owner, locate, owner_of
from stepgraph.torch_compat import awaits_static_graph

MOST_OBJECTS = 2_000_000
MOST_COPIED_BYTES = 1 << 26


def slot_of(descriptor: Any, instance: Any) -> Any:
    try:
        return descriptor.__get__(instance)
    except AttributeError:
        return MISSING


def is_users(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return (
        owner_of(file) is Owner.USER
        if file
        else getattr(module, "__name__", "") not in sys.builtin_module_names
    )


def place_of(iterator: Any) -> Any:
    """What changes when it advances. One that is written in C shows that only in its own bytes."""
    frame = getattr(iterator, "gi_frame", None)
    variables = frame.f_locals if frame else getattr(iterator, "__dict__", {})
    own = ctypes.string_at(id(iterator), type(iterator).__basicsize__)[object.__basicsize__ :]
    return frame.f_lasti if frame else own, [*map(id, variables.values())]


def cannot_put_back(iterator: Any, line: str) -> CompileError:
    return CompileError(
        f"The step uses a {type(iterator).__name__}{line}, which a rehearsal could not put back. "
        "Leave the example out: stepgraph.compile(step)."
    )


def set_entries(fields: dict[Any, Any], before: list[tuple[Any, Any]]) -> None:
    base: Any = collections.OrderedDict if isinstance(fields, collections.OrderedDict) else dict
    now = list(base.items(fields))
    if len(now) != len(before) or any(
        a[0] is not b[0] or a[1] is not b[1] for a, b in zip(now, before, strict=True)
    ):
        base.clear(fields)
        for key, value in before:
            base.__setitem__(fields, key, value)


def set_items(base: Any, container: Any, before: list[Any]) -> None:
    if list(map(id, base.__iter__(container))) != list(map(id, before)):
        base.clear(container)
        (base.update if base is set else base.extend)(container, before)


def set_field(holder: Any, name: str, get: Callable[[], Any], before: Any) -> None:
    """Past the holder's own `__setattr__`."""
    if get() is not before:
        base: Any = type if isinstance(holder, type) else object
        base.__delattr__(holder, name) if before is MISSING else base.__setattr__(
            holder, name, before
        )


def learns_from_first_call(value: Any) -> str | None:
    if torch.nn.parameter.is_lazy(value):
        return "a lazy module"
    return "a DistributedDataParallel with static_graph" if awaits_static_graph(value) else None


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def set_tensor(tensor: Tensor, data: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    if not is_wrapper_subclass(tensor) and not tensor.is_set_to(data):
        tensor.data = data
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad).grad = gradient


class Snapshot:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.optimizers: list[torch.optim.Optimizer] = []
        self._undo: list[Callable[[], Any]] = []
        self._iterators: dict[int, tuple[Any, Any]] = {}
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._modules: list[types.ModuleType] = []
        self._waiting = [*roots, random.random.__self__, torch.default_generator]  # type: ignore[attr-defined]
        if numpy := sys.modules.get("numpy"):
            self._keep(numpy.random.set_state, numpy.random.get_state(legacy=False))
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._waiting += torch.cuda.default_generators
        taken: set[tuple[int, str]] = set()
        while self._waiting and len(self._seen) < MOST_OBJECTS:
            value = self._waiting.pop()
            if type(value) not in CONSTANTS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
            for module in () if self._waiting else self._modules:
                for name in self._names & vars(module).keys():
                    if (id(module), name) not in taken:
                        taken.add((id(module), name))
                        self._keep_entry(vars(module), name)

    @property
    def models(self) -> list[torch.nn.Module]:
        return [each for each in self._seen.values() if issubclass(type(each), torch.nn.Module)]

    def put_back(self) -> None:
        for undo in self._undo:
            undo()

    @contextmanager
    def guarding_iterators(self) -> Iterator[None]:
        """Raises before `next` or a queue takes an item, and else after the run that took one."""
        thread = threading.get_ident()

        def guarded(original: Callable[..., Any]) -> Any:
            @functools.wraps(original)
            def call(holder: Any, /, *arguments: Any, **options: Any) -> Any:
                if id(holder) in self._iterators and threading.get_ident() == thread:
                    raise cannot_put_back(holder, f" at {locate()}")
                return original(holder, *arguments, **options)

            return call

        with ExitStack() as undo:
            for holder, name in ((builtins, "next"), (queue.Queue, "get"), (queue.Queue, "put")):
                undo.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, guarded(getattr(holder, name)))
            yield
        for iterator, place in self._iterators.values():
            if place is not None and place_of(iterator) != place:
                raise cannot_put_back(iterator, "")

    def _keep(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._undo.append(functools.partial(function, *arguments))

    def _keep_entry(self, fields: dict[str, Any], name: str) -> None:
        if name in fields:
            self._keep(fields.__setitem__, name, fields[name])
            self._waiting.append(fields[name])
        else:
            self._keep(fields.pop, name, None)

    def _keep_field(self, holder: Any, name: str, get: Callable[[], Any]) -> None:
        self._keep(set_field, holder, name, get, get())
        self._waiting.append(get())

    def _visit(self, value: Any) -> None:
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is types.FunctionType:
            self._visit_function(value)
        elif kind in WRAPPERS:
            self._waiting += (getattr(value, name) for name in WRAPPERS[kind])
        elif kind is types.BuiltinFunctionType or getattr(kind, "is_compiled_step", False):
            self._waiting.append(getattr(value, "__wrapped__", None) or value.__self__)
        elif issubclass(kind, types.ModuleType):
            self._modules += [value] if is_users(value) else []
        elif issubclass(kind, type):
            for each in value.__mro__ if is_users(sys.modules.get(value.__module__)) else ():
                for name in [
                    name for name in vars(each) if is_users(sys.modules.get(each.__module__))
                ]:
                    self._keep_field(each, name, functools.partial(vars(each).get, name, MISSING))
        elif kind is torch.Generator:
            self._keep(value.set_state, value.get_state())
        elif issubclass(kind, random.Random) and kind is not random.SystemRandom:
            self._keep(value.setstate, value.getstate())
        elif numpy and issubclass(kind, numpy.random.Generator):
            self._keep(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif numpy and issubclass(kind, numpy.random.RandomState):
            self._keep(value.set_state, value.get_state(legacy=False))
        elif numpy and issubclass(kind, numpy.ndarray):
            if value.flags.writeable and value.nbytes <= MOST_COPIED_BYTES:
                self._keep(numpy.copyto, value, value.copy())
        elif kind is bytearray:
            self._keep(value.__setitem__, slice(None), bytes(value))
        elif issubclass(kind, queue.Queue):
            self._iterators[id(value)] = value, None
        elif hasattr(kind, "__next__") and not hasattr(kind, "write"):
            self._iterators[id(value)] = value, place_of(value)
            inner = gc.get_referents(value)  # `cycle` and `zip` only advance other iterators
            self._waiting += (each for each in inner if isinstance(each, Iterator | tuple))
        elif not kind.__module__.startswith(
            ("logging", "threading", "concurrent", "multiprocessing", "queue", "_pytest")
        ):
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._keep_field(cell, "cell_contents", functools.partial(contents_of, cell))
        if owner_of(function.__code__.co_filename) is not Owner.USER:
            return
        self._waiting += function.__defaults__, function.__kwdefaults__, vars(function)
        for name in {name for code in nested_in(function.__code__) for name in code.co_names}:
            self._names.add(name)
            self._keep_entry(function.__globals__, name)

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)
        if (unstarted := learns_from_first_call(value)) is not None:
            raise CompileError(
                f"The step has {unstarted}, whose first call a rehearsal could not undo. "
                "Leave the example out: stepgraph.compile(step)."
            )
        if issubclass(kind, Tensor) and value.layout == torch.strided and not value.is_nested:
            self._keep(
                set_tensor,
                value,
                value.detach(),
                value.requires_grad,
                value.grad if value.is_leaf else None,
            )
        elif issubclass(kind, dict) and value is not sys.modules:
            entries = list(
                (
                    collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
                ).items(value)
            )
            self._keep(set_entries, value, entries)
            self._waiting += (each for entry in entries for each in entry)
        elif issubclass(kind, torch.optim.Optimizer):
            self.optimizers.append(value)
        for base in (list, set, collections.deque, tuple):
            if issubclass(kind, base):
                self._waiting += (items := list(base.__iter__(value)))
                if base is not tuple:
                    self._keep(set_items, base, value, items)
        self._waiting.append(kind)
        if kind.__dictoffset__:
            self._waiting.append(object.__getattribute__(value, "__dict__"))
        for each in kind.__mro__:
            for name, slot in vars(each).items() if "__slots__" in vars(each) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    self._keep_field(value, name, functools.partial(slot_of, slot, value))


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
