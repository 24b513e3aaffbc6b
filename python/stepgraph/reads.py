"""Traces two runs of a step, to find the Python values that outlive it and that it reads."""

import gc
import inspect
import sys
import weakref
from collections import Counter, UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph import torch_compat
from stepgraph.chains import Chain, Line, Link, lines_of
from stepgraph.errors import CompileError
from stepgraph.guards import MISSING, Access, Guard, is_plain, read
from stepgraph.sources import Owner, line_of, locate, owner_of

MOST_ITEMS = 256
"""Of a list or a dict that is used as a whole. Past it, only the length is watched."""
MOST_ARRAY_BYTES = 1 << 16
MODULE_PLUMBING = nn.Module.__init__.__code__.co_filename
HAS_SETTINGS = (nn.Module, torch.GradScaler, torch.optim.lr_scheduler.LRScheduler, UserDict)


def is_unchanged(before: Any, now: Any) -> bool:
    if isinstance(now, Tensor) and isinstance(before, weakref.ref):
        return before() is now
    return now is before or (is_plain(now) and is_plain(before) and now == before)


def place_of(holder: Any, name: str) -> tuple[Access, Any] | None:
    """Where an attribute is stored. A property or a method is not, and is traced by itself."""
    if isinstance(holder, Tensor) or is_plain(holder):
        return None
    if isinstance(holder, ModuleType):
        file = vars(holder).get("__file__")
        return (Access.ITEM, vars(holder)) if file and owner_of(file) is Owner.USER else None
    own = inspect.getattr_static(holder, "__dict__", None) and object.__getattribute__(
        holder, "__dict__"
    )
    stores = [own] if isinstance(own, dict) else []
    if isinstance(holder, nn.Module):
        stores += [vars(holder).get(kind, {}) for kind in torch_compat.MEMBERS]
    for store in stores:
        if name in store:
            return Access.ITEM, store
    found = inspect.getattr_static(holder, name, MISSING)
    is_field = isinstance(found, MemberDescriptorType) or name in getattr(
        type(holder), "_fields", ()
    )
    if is_field or (found is not MISSING and not hasattr(type(found), "__get__")):
        return Access.ATTRIBUTE, holder
    return (Access.ITEM, holder) if isinstance(holder, dict) and name in holder else None


def can_subscript(holder: Any, key: Any) -> bool:
    sequences = (list, tuple, nn.Sequential, nn.ModuleList)
    return isinstance(holder, dict | nn.ModuleDict) or (
        isinstance(holder, sequences) and isinstance(key, int)
    )


def refuse_counter(name: str, line: str, before: Any, now: Any) -> None:
    if type(before) in (int, float) and type(now) is type(before) and now != before:
        raise CompileError(
            f"The step changes `{name}` and branches on it at {line}, and a graph freezes the "
            "host's branches. Decide outside the step, pass that as an argument, and prepare each "
            "of its values."
        )


class Reads:
    """In the user's code it follows every variable. In a library's, only a module's own fields."""

    def __init__(self, step: Any) -> None:
        code = getattr(inspect.unwrap(step), "__code__", None)
        self._step_file = code.co_filename if code else None
        self._runs: list[dict[tuple[Any, ...], Guard]] = []
        """They expect a tensor weakly, since compiling must notice if the step drops it."""
        self._originals: list[tuple[Access, Any, Any, Tensor]] = []
        self._closures: set[CodeType] = set()
        self._free: dict[tuple[str, int], tuple[Any, str]] = {}
        self._deciding: dict[Any, str] = {}
        """The places, and the free variables' names, that a line with a branch reads."""
        self._set_modes: set[int] = set()
        self._place: tuple[Any, ...] = ()
        self.names: set[str] = set()
        """All that the user's lines have looked up."""
        self.modules: dict[int, nn.Module] = {}
        """Those whose methods the latest traced run has called."""

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Does nothing after the second run."""
        if len(self._runs) == 2:
            yield
            return
        self._runs.append({})
        self._set_modes.clear()
        self.modules.clear()
        outer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(outer)
            self._note_cells()
        if len(self._runs) == 2:
            # What the step makes anew in each run has another holder each time.
            first, second = self._runs
            lasting = {place[0] for place in first} & {place[0] for place in second}
            self._runs = [
                {},
                {place: seen for place, seen in second.items() if place[0] in lasting},
            ]
            self._originals = [each for each in self._originals if id(each[1]) in lasting]
            for place, seen in second.items():
                if place in self._deciding and place in first:
                    before = first[place].expected
                    refuse_counter(seen.name, self._deciding[place], before, seen.expected)

    def guards(self) -> Iterator[Guard]:
        """For all but what the step itself changes."""
        found = [(seen, read(*seen[:3])) for seen in self._runs[-1].values()]
        filled = {id(seen.holder) for seen, now in found if not is_unchanged(seen.expected, now)}
        for seen, now in found:
            if is_unchanged(seen.expected, now) and not (
                seen.access is Access.LENGTH and id(seen.holder) in filled
            ):
                yield seen._replace(expected=now)

    def restore_tensors(self) -> None:
        """After a failure: binds each name that held a tensor to that tensor again."""
        for access, holder, key, tensor in self._originals:
            if access is Access.CELL:
                holder.cell_contents = tensor
            elif access is Access.ITEM:
                holder[key] = tensor

    def _is_users(self, code: CodeType) -> bool:
        file = code.co_filename
        return file != MODULE_PLUMBING and (file == self._step_file or owner_of(file) is Owner.USER)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        is_method = code.co_argcount > 0 and code.co_varnames[0] == "self"
        subject = frame.f_locals.get("self") if is_method else None
        if isinstance(subject, nn.Module):
            self.modules[id(subject)] = subject
        if isinstance(subject, nn.Module) and code.co_name in torch_compat.MODULE_CALLS:
            self._note_module(subject)
        if isinstance(subject, nn.Module) and code.co_name == "train":
            self._set_modes.add(id(vars(subject)))
        if self._is_users(code):
            if code.co_freevars:
                self._closures.add(code)
            return self._on_line
        has_settings = isinstance(subject, HAS_SETTINGS)
        return self._on_line if has_settings and code.co_filename != MODULE_PLUMBING else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and (facts := lines_of(frame.f_code).get(frame.f_lineno)):
            is_users = self._is_users(frame.f_code)
            for chain in facts.chains:
                if is_users:
                    self.names.update([chain.name, *(str(key) for _, key in chain.links)])
                if is_users or chain.name == "self":
                    self._follow(frame, chain, facts, facts.branches and is_users)
        return self._on_line

    def _note_module(self, module: nn.Module) -> None:
        fields, name = vars(module), type(module).__name__
        if (id(fields.get(torch_compat.FORWARD_HOOKS[0])), Access.LENGTH, None) in self._runs[-1]:
            return
        line = locate()
        self._note(Access.ITEM, fields, "training", f"{name}.training", line)
        for hooks in torch_compat.FORWARD_HOOKS:
            if hooks in fields:
                self._note(Access.LENGTH, fields[hooks], None, f"len({name}.{hooks})", line)

    def _follow(self, frame: FrameType, chain: Chain, facts: Line, decides: bool) -> None:
        name, line = chain.name, line_of(frame)
        self._place = ()
        if chain.is_global:
            value = self._note(Access.ITEM, frame.f_globals, name, name, line)
        else:
            value = frame.f_locals.get(name, MISSING)
            if name in frame.f_code.co_freevars:
                self._free.setdefault((name, id(value)), (value, line))
                if decides and not chain.links:
                    self._deciding[name] = line
        whole = facts.iterates
        for link, key in chain.links:
            if link is Link.VARIABLE:
                key = frame.f_locals.get(key, frame.f_globals.get(key, MISSING))
            if link is Link.ATTRIBUTE and (place := place_of(value, key)):
                name = f"{name}.{key}"
                value = self._note(*place, key, name, line)
            elif link is not Link.ATTRIBUTE and is_plain(key) and can_subscript(value, key):
                name, value = f"{name}[{key!r}]", self._item(value, key, name, line)
            else:
                whole = True
                break
        if decides:
            self._deciding[self._place] = line
        if any(each.name in ("getattr", "hasattr") for each in facts.chains):
            for text in facts.texts:
                if place := place_of(value, text):
                    self._note(*place, text, f"{name}.{text}", line)
                elif not callable(value) or isinstance(value, nn.Module):
                    self._item(getattr(value, "__dict__", ()), text, f"vars({name})", line)
        if not chain.is_target:
            self._note_contents(value, name, line, 2, whole)

    def _item(self, holder: Any, key: Any, name: str, line: str) -> Any:
        if isinstance(holder, dict):
            if key not in holder:
                self._note(Access.CONTAINS, holder, key, f"{key!r} in {name}", line)
            return self._note(Access.ITEM, holder, key, f"{name}[{key!r}]", line)
        if isinstance(holder, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            children = getattr(holder, torch_compat.CHILDREN)
            return (
                read(Access.INDEX, list(children.values()), key)
                if isinstance(key, int)
                else children.get(key, MISSING)
            )
        if not isinstance(holder, list):
            return read(Access.INDEX, holder, key) if isinstance(key, int) else MISSING
        if key < 0:
            self._note(Access.LENGTH, holder, None, f"len({name})", line)
        return self._note(Access.INDEX, holder, key % max(len(holder), 1), f"{name}[{key}]", line)

    def _note_contents(self, value: Any, name: str, line: str, depth: int, whole: bool) -> None:
        """Of a dict that is only passed on, not used `whole`, just the tensors."""
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray):
            is_numeric = value.dtype.kind in "biufc"
            if is_numeric and value.flags.c_contiguous and value.nbytes <= MOST_ARRAY_BYTES:
                self._note(Access.BYTES, value, None, name, line)
        if depth == 0 or not isinstance(value, list | dict | tuple):
            return
        if isinstance(value, dict) and "params" in value and "lr" in value:
            return  # an optimizer's group, whose settings may change
        all_items = whole or not isinstance(value, dict)
        if all_items and not isinstance(value, tuple):
            if (id(value), Access.LENGTH, None) in self._runs[-1]:
                return
            self._note(Access.LENGTH, value, None, f"len({name})", line)
        if len(value) <= MOST_ITEMS:
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                if is_plain(key) and (all_items or not is_plain(value[key])):
                    item = self._item(value, key, name, line)
                    self._note_contents(item, f"{name}[{key!r}]", line, depth - 1, False)

    def _note(self, access: Access, holder: Any, key: Any, name: str, line: str) -> Any:
        value = read(access, holder, key)
        place = self._place = (id(holder), access, key)
        if key == "training" and id(holder) in self._set_modes:
            return value  # the step has chosen the mode itself
        if (
            value is not MISSING
            and not isinstance(value, ModuleType)
            and place not in self._runs[-1]
        ):
            is_tensor = isinstance(value, Tensor)
            if is_tensor and len(self._runs) == 1:
                self._originals.append((access, holder, key, value))
            kept = weakref.ref(value) if is_tensor else value
            self._runs[-1][place] = Guard(access, holder, key, kept, name, line)
        return value

    def _note_cells(self) -> None:
        """A frame does not show its cells, so they are taken from the functions that have run."""
        free, self._free = self._free, {}
        cells = {
            id(cell): (name, cell)
            for each in (gc.get_referrers(*self._closures) if free else [])
            if isinstance(each, FunctionType) and each.__code__ in self._closures
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
        }
        # Where two cells have one name, there is no telling which was read.
        counts = Counter(name for name, _ in cells.values())
        for name, cell in cells.values():
            now = read(Access.CELL, cell, None)
            if found := free.get((name, id(now))):
                self._note(Access.CELL, cell, None, name, found[1])
            if name in self._deciding and len(self._runs) == 2 and counts[name] == 1:
                before = next((seen[0] for key, seen in free.items() if key[0] == name), None)
                refuse_counter(name, self._deciding[name], before, now)
