"""Finds all that host code can reach by the names that it uses, and guards it."""

import abc
import collections
import contextvars
import functools
import gc
import importlib.util
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from stepgraph import _native, torch_compat
from stepgraph.follow.updates import CHANGING_SETTINGS
from stepgraph.skip import harmless, sharding
from stepgraph.skip.bytecode import line_of, nested_in
from stepgraph.skip.footprint import BY_NAME, Footprint, Unprovable, is_trusted
from stepgraph.skip.reads import Reads

MOST_OBJECTS = 200_000
MISSING = object()

OPEN_BASES = {
    *harmless.CONTAINERS,
    *harmless.DICTS,
    *harmless.CONSTANTS,
    *(object, types.SimpleNamespace, types.ModuleType, torch_compat.TENSOR_BASE),
    *(
        each
        for each in harmless.TYPES
        if issubclass(each, BaseException) or each.__module__ == "typing"
    ),
}
"""The classes written in C whose whole state a walk can see."""

WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
}
CALLED_BY_WRAPPERS = {"fget", "fset", "fdel", "func"}
SLOT_FIELDS = types.MemberDescriptorType


@functools.cache
def fields_in_c(kind: type) -> set[str]:
    """Those that no dict holds, such as a function's `__closure__` or an error's `errno`."""
    descriptors = types.GetSetDescriptorType, SLOT_FIELDS
    return {name for name, field in vars(kind).items() if type(field) in descriptors} - {"__dict__"}


def is_constant(value: Any) -> bool:
    kind = type(value)
    if (
        kind in harmless.CONSTANTS
        or kind is object
        or kind in torch_compat.STATELESS_OF_RANKS
        or kind in harmless.C_METHODS
        or kind is SLOT_FIELDS
    ):
        return True
    numpy = sys.modules.get("numpy")
    return (
        issubclass(kind, (*torch_compat.STATELESS, *torch_compat.OPERATORS, _native.Communicator))
        or kind.__name__ in ("_abc_data", "_tuplegetter", "_lru_list_elem", "instancemethod")
        or (
            numpy is not None
            and issubclass(kind, (numpy.number, numpy.bool_, numpy.dtype, numpy.ufunc))
        )
        or kind.__module__ == "typing"
        or "__entries" in vars(kind)  # an enum of pybind11
    )


class Reach:
    def __init__(self, footprint: Footprint, roots: Iterable[Any], groups: Iterable[Any]) -> None:
        """`groups` are those of optimizers whose updates take their settings anew in each call."""
        self.state = _native.HostState()
        self.tensors: list[Tensor] = []
        self.hooks: set[int] = set()
        """Those on gradients whose state it guards."""
        self.objects: dict[int, Any] = {}
        self.reads = Reads(footprint)
        self.open_groups: set[int] = set()
        """Those whose settings nothing but the stock optimizers reads. They are not guarded."""
        self._footprint = footprint
        self._names = frozenset(self.reads.names)
        self._keys: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._explained: set[types.CodeType] = set()
        self._weak: list[tuple[Any, Any]] = []
        self._via: dict[int, Any] = {}
        self._arrivals: collections.Counter[int] = collections.Counter()
        self._groups = {id(each): each for each in groups}
        self._waiting: list[tuple[Any, Any]] = [
            (root, None) for root in (*roots, *footprint.entered)
        ]
        if footprint.has_shards:
            self.state.add_dict(torch_compat.CONTAINER_KINDS, None, False)
            self._add(sharding.entries(), None)
            for switch in torch_compat.SHARDING_SWITCHES:
                self._follow_call(switch, None)
        self._follow_call(abc.get_cache_token, "isinstance")
        self._walk()

    def name_of(self, holder: Any) -> Any:
        """The last variable or attribute on the way to it."""
        return self._via.get(id(holder))

    def _walk(self) -> None:
        if unchecked := self._names & torch_compat.UNCHECKED_FIELDS:
            name = min(unchecked)
            raise Unprovable(f"the use of {name}", line=self.reads.line_using(name))
        while self._waiting:
            value, via = self._waiting.pop()
            if type(value) in harmless.CONSTANTS:
                continue
            self._arrivals[id(value)] += 1
            if id(value) not in self.objects:
                self.objects[id(value)], self._via[id(value)] = value, via
                self._visit(value, via)
            if len(self.objects) + len(self._waiting) > MOST_OBJECTS:
                raise Unprovable(f"the size of `{via}`", line=self.reads.line_using(via))
        # A guard holds what it compares, so it would keep such an object from ending.
        for reference, via in self._weak:
            if id(reference()) not in self.objects:
                raise Unprovable(f"the weak reference in `{via}`", line=self.reads.line_using(via))
        for code in self._footprint.ran.keys() - self._explained:
            raise Unprovable(f"the callback {code.co_name}", line=line_of(code))
        for fields, keys in self._keys.values():
            self.state.add_dict(fields, frozenset(keys), False)
        self._guard_groups()

    def _guard_groups(self) -> None:
        stock = tuple(torch.optim.__path__)
        users = self.reads.users.get("param_groups", [])
        only_stock = (
            "param_groups" not in self._footprint.names
            and not self._footprint.takes_any_name
            and all(
                code.co_filename.startswith(stock)
                and code.co_name
                in (
                    "step",
                    "zero_grad",
                    "_accelerator_graph_capture_health_check",
                    "_cuda_graph_capture_health_check",
                )
                for code, _ in users
            )
        )
        lists = {
            id(group): each
            for each in self.objects.values()
            if type(each) is list and self._via[id(each)] == "param_groups"
            for group in each
        }
        for key, group in self._groups.items():
            if key not in self.objects:
                continue
            if (
                only_stock
                and key in lists
                and self._arrivals[key] == self._arrivals[id(lists[key])] == 1
            ):
                self.open_groups.add(key)
            self.state.add_dict(
                group,
                CHANGING_SETTINGS if key in self.open_groups else None,
                key in self.open_groups,
            )

    def _add(self, values: Iterable[Any], via: Any) -> None:
        self._waiting += ((value, via) for value in values)

    def _require_harmless(self, called: Any, via: Any) -> None:
        if called is not None and not harmless.is_harmless(called):
            raise Unprovable(f"the function behind `{via}`", line=self.reads.line_using(via))

    def _visit(self, value: Any, via: Any) -> None:
        kind = type(value)
        if is_constant(value):
            return
        if kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind in WRAPPERS:
            for name in WRAPPERS[kind]:
                if name in CALLED_BY_WRAPPERS and (kind is property and via in self._names):
                    self._require_harmless(getattr(value, name), via)
                self._add([getattr(value, name)], via)
            if kind.__dictoffset__:
                self._visit_own_fields(value)
        elif kind is types.BuiltinFunctionType:
            if (
                not isinstance(value.__self__, types.ModuleType)
                and harmless.is_harmless(value)
                and value not in harmless.FUNCTIONS
            ):
                self._add([value.__self__], via)
        elif kind is harmless.CACHED_FUNCTION or kind is types.MappingProxyType:
            self._add((each for each in gc.get_referents(value) if not isinstance(each, type)), via)
        elif kind is contextvars.ContextVar:
            self._follow_call(functools.partial(value.get, MISSING), via)
            self._add(gc.get_referents(value), via)
        elif kind is weakref.ref:
            if value() is None or issubclass(type(value()), type | torch.optim.Optimizer):
                self._follow_call(value, via)
            else:
                self._weak.append((value, via))
        elif kind in torch_compat.REDUCER:
            self._visit_reducer(value, via)
        elif getattr(kind, "is_compiled_step", False):
            self._add([getattr(value, "__wrapped__", None)], via)
            if hasattr(kind, "OWN_FIELDS"):  # the user may keep attributes on it, as on a function
                for name in self._names - value.OWN_FIELDS:
                    self._add([self._guard_key(vars(value), name)], name)
        else:
            self._visit_instance(value, via)

    def _visit_reducer(self, reducer: Any, via: Any) -> None:
        if not _native.resting_state_of(reducer):
            raise Unprovable(
                "DistributedDataParallel with a hook, a join, `find_unused_parameters` or "
                "`static_graph`, or between its forward and backward,",
                line=self.reads.line_using(via),
            )
        self._follow_call(functools.partial(_native.resting_state_of, reducer), via)
        tensors, hooks = _native.tensors_and_hooks_of(reducer)
        self._add(tensors, via)
        self.hooks.update(hooks)

    def _follow_call(self, getter: Any, via: Any) -> None:
        value = getter()
        self.state.add_call(getter, value)
        self._add([value], via)

    def _follow_attributes(self, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            self._follow_call(functools.partial(getattr, owner, name, MISSING), name)

    def _visit_own_fields(self, owner: Any) -> None:
        if (fields := self.state.add_instance(owner)) is not None:
            self._visit_fields(owner, fields)

    def _visit_fields(self, owner: Any, fields: dict[str, Any]) -> None:
        if sharding.is_state(type(owner)):
            if fields.get(torch_compat.STREAM_OF_HOOK) is not None:
                raise Unprovable("FSDP2's hook on a stream of your own")
            self.state.add_dict(fields, None, False)
            for name, value in sharding.used_fields(fields):
                self._require_harmless(value if callable(value) else None, name)
                self._add([value], name)
        elif (
            self._footprint.takes_any_name
            or id(owner) in self._footprint.whole
            or isinstance(owner, types.SimpleNamespace)
        ):
            self.state.add_dict(fields, None, False)
            self._waiting += ((value, name) for name, value in fields.items())
        else:
            self.state.add_dict(fields, self._names, False)
            self._waiting += ((fields[name], name) for name in fields.keys() & self._names)

    def _visit_instance(self, value: Any, via: Any) -> None:
        kind = type(value)
        if not all(
            each in OPEN_BASES or harmless.is_written_in_python(each) for each in kind.__mro__
        ):
            raise Unprovable(
                f"the {kind.__name__} in `{via}`, whose state cannot be compared,",
                "Use it outside the step, and pass on what it gives.",
                self.reads.line_using(via),
            )
        if issubclass(kind, Tensor):
            self.tensors.append(value)
        elif issubclass(kind, BaseException):
            for each in OPEN_BASES.intersection(kind.__mro__[:-1]):
                self._follow_attributes(
                    value,
                    (name for name in fields_in_c(each) if name in self._names or name[0] != "_"),
                )
        elif issubclass(kind, dict):
            self._visit_dict(value, via)
        elif base := next((each for each in harmless.CONTAINERS if issubclass(kind, each)), None):
            if base not in (tuple, frozenset):
                self.state.add_items(value)
            self._add(base.__iter__(value), via)  # type: ignore[attr-defined]
        if kind in OPEN_BASES and not kind.__dictoffset__:
            return
        self._add([kind], via)
        self._visit_own_fields(value)
        for each in filter(harmless.is_written_in_python, kind.__mro__):
            for name, slot in vars(each).items() if "__slots__" in vars(each) else ():
                if type(slot) is SLOT_FIELDS and slot.__objclass__ is each:
                    self._add([self.state.add_slot(value, slot)], name)

    def _visit_dict(self, value: dict[Any, Any], via: Any) -> None:
        if value is sys.modules:
            raise Unprovable("the use of sys.modules", line=self.reads.line_using("modules"))
        if id(value) not in self._groups:
            self.state.add_dict(value, None, False)
        self._add((*dict.keys(value), *dict.values(value)), via)
        if isinstance(value, collections.OrderedDict) and len(value) > 1:
            self.state.add_items(value)  # a change of its order touches no entry
        if isinstance(value, collections.defaultdict):
            self._require_harmless(value.default_factory, via)
            self._follow_call(functools.partial(getattr, value, "default_factory"), via)

    def _visit_class(self, kind: type) -> None:
        if not harmless.is_written_in_python(kind) or kind in torch_compat.HARMLESS_TYPES:
            return
        self.state.add_class(kind)
        self._add((*kind.__mro__[1:], type(kind)), kind.__name__)
        (fields,) = gc.get_referents(vars(kind))
        self.state.add_dict(fields, None, False)
        takes_all = id(kind) in self._footprint.whole
        for name, value in fields.items():
            is_special = name.startswith("__") and (callable(value) or type(value) in WRAPPERS)
            if name in self._names or takes_all or (is_special and self._may_matter(value)):
                self._add([value], name)

    def _may_matter(self, method: Any) -> bool:
        """Of a special method that no code has asked for by name."""
        if type(method) is not types.FunctionType or self._footprint.takes_any_name:
            return True
        code = method.__code__
        return is_trusted(code.co_filename) or self.reads.of(code) is not None

    def _guard_key(self, fields: dict[str, Any], key: str) -> Any:
        self._keys.setdefault(id(fields), (fields, set()))[1].add(key)
        return fields.get(key, MISSING)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._visit_own_fields(function)
        if is_trusted(code.co_filename):
            self._add([getattr(function, "__wrapped__", None)], code.co_name)
            return
        for name, cell in cells.items() if sharding.is_sharding(code.co_filename) else ():
            self.state.add_cell(cell)
            self._add(gc.get_referents(cell), name)
        reads = self.reads.of(code)
        in_a_call = ("__code__", "__defaults__", "__kwdefaults__") if reads is not None else ()
        for name in (fields_in_c(types.FunctionType) & self._names).union(in_a_call):
            if self.state.add_function_field(function, name):
                self._add([getattr(function, name)], code.co_name)
            else:
                self._follow_attributes(function, [name])
        if reads is None:
            return
        self._explained.update(nested_in(code))
        for name in cells.keys() & (reads.cells | {"__class__"}):
            self.state.add_cell(cells[name])
            self._add(gc.get_referents(cells[name]), name)
        for name, *attributes in reads.chains:
            value = self._guard_key(function.__globals__, name)
            if value is MISSING:
                if name in (*BY_NAME, "next"):  # a watch or a rehearsal replaces them
                    continue
                value = self._guard_key(cast(Any, function).__builtins__, name)
            self._follow_chain(value, name, attributes)
        for level, name in reads.imports:
            self._add(harmless.members(sys.modules["_frozen_importlib"], "_handle_fromlist"), name)
            full = importlib.util.resolve_name(
                "." * level + name, function.__globals__.get("__package__")
            )
            for each in {full, full.partition(".")[0]}:
                self._add([self._guard_key(sys.modules, each)], name)
            for each in code.co_names:  # `from` looks there for what its module lacks
                self._add([self._guard_key(sys.modules, f"{full}.{each}")], each)

    def _follow_chain(self, value: Any, name: str, attributes: list[str]) -> None:
        """A module that is only passed through is not searched for all the other names."""
        for attribute in attributes:
            if type(value) is not types.ModuleType or attribute not in vars(value):
                break
            value, name = self._guard_key(vars(value), attribute), attribute
        self._add([value], name)
