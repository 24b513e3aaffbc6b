"""Takes arguments apart to compare them, and results to make them again."""

import collections
import dataclasses
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from typing import Any

from torch import Tensor

from stepgraph import torch_compat
from stepgraph.follow.shards import dtensor_class
from stepgraph.skip import harmless
from stepgraph.skip.footprint import Unprovable
from stepgraph.skip.reach import is_constant

MOST_ITEMS = 256
PLAIN = harmless.CONSTANTS - {float, complex, slice}

Builder = Callable[[Sequence[Any], Sequence[Any]], Any]
"""Takes the tensors, and the containers among the arguments."""


class Arguments:
    """Those of one call. Two calls with equal keys differ only in their tensors."""

    __slots__ = ("containers", "key", "objects", "tensors")

    def __init__(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []
        """They are compared by what they hold."""
        self.objects: list[Any] = []
        """They have to be the same ones."""
        keys = tuple(map(self._key_of, (*arguments, *options.values())))
        are_bare = not options and all(each is Tensor for each in keys)
        self.key: Hashable = len(keys) if are_bare else (tuple(options), keys)

    def _key_of(self, value: Any) -> Hashable:
        kind: type = type(value)
        if kind in PLAIN:
            return kind, value
        if kind is float:
            return float.hex(value)
        if kind is complex:
            return kind, repr(value)
        if kind is slice:
            return kind, *map(self._key_of, (value.start, value.stop, value.step))
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return (kind, self._key_of(dict(vars(value)))) if vars(value) else kind
        if kind is types.MethodType:
            return kind, self._key_of(value.__func__), self._key_of(value.__self__)
        if len(self.containers) < MOST_ITEMS and is_record(value):
            self.containers.append(value)
            items, fields = contents_of(value)
            if len(items) < MOST_ITEMS:
                return (
                    kind,
                    tuple(map(self._key_of, items)),
                    tuple(fields),
                    tuple(map(self._key_of, fields.values())),
                )
        self.objects.append(value)
        return id(value)


def is_open(kind: type) -> bool:
    """Whether its items and its `__dict__` are all that an instance has."""
    bases = (object, tuple, list, dict, collections.OrderedDict, types.SimpleNamespace)
    return all(
        each in bases
        or each.__name__ == "Generic"
        or (harmless.is_written_in_python(each) and not vars(each).get("__slots__"))
        for each in kind.__mro__
    )


def is_record(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, list, dict):
        return True
    is_data = isinstance(
        value, tuple | Mapping | types.SimpleNamespace
    ) or dataclasses.is_dataclass(kind)
    return is_data and not callable(value) and is_open(kind)


def contents_of(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """Its items, with each key before its value, and its fields. None of its own code runs."""
    items: list[Any] = []
    if isinstance(value, dict):
        base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        items = [each for pair in base.items(value) for each in pair]
    elif isinstance(value, tuple | list):
        items = list(tuple.__iter__(value) if isinstance(value, tuple) else list.__iter__(value))
    return items, object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def assemble(kind: Any, items: list[Any], fields: dict[str, Any]) -> Any:
    made: Any
    if issubclass(kind, tuple):
        made = kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    elif issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        made = base.__new__(kind)
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(made, key, value)
    elif issubclass(kind, list):
        made = list.__new__(kind)
        list.extend(made, items)
    else:
        made = (
            types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else object
        ).__new__(kind)
    if fields:
        object.__getattribute__(made, "__dict__").update(fields)
    return made


class Template:
    """Makes a value again, round other tensors."""

    def __init__(
        self, value: Any, lasting: Mapping[int, Any], containers: Sequence[Any] = ()
    ) -> None:
        """`lasting` objects stay themselves, and so do the `containers` of a call's arguments."""
        self.tensors: list[Tensor] = []
        self._lasting = lasting
        self._containers = {id(each): index for index, each in enumerate(containers)}
        self._places: dict[int, int] = {}
        self._made: set[int] = set()
        self.build = self._builder_of(value)

    def release_tensors(self) -> list[Tensor]:
        tensors, self.tensors = self.tensors, []
        return tensors

    def _builder_of(self, value: Any) -> Builder:
        kind, key = type(value), id(value)
        if key in self._containers and kind is not tuple:
            place = self._containers[key]
            return lambda tensors, containers: containers[place]
        if key in self._lasting or is_constant(value) or isinstance(value, type | Enum):
            return lambda tensors, containers: value
        if kind is dtensor_class() and not (
            value.requires_grad or vars(value) or key in self._made
        ):
            self._made.add(key)
            make = torch_compat.maker_like(value)
            shard = self._builder_of(torch_compat.local_tensor(value))
            return lambda *given: make(shard(*given))
        if isinstance(value, Tensor):
            index = self._places.setdefault(key, len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(value)
            return lambda tensors, containers: tensors[index]
        is_named_tuple = kind.__module__ == "torch.return_types"
        if not (is_named_tuple or is_open(kind)) or (
            key in self._made and not isinstance(value, tuple)
        ):
            raise Unprovable(
                f"the {kind.__name__} in the result", "Return tensors in plain containers."
            )
        self._made.add(key)
        own_items, own_fields = contents_of(value)
        items = [self._builder_of(each) for each in own_items]
        fields = {name: self._builder_of(each) for name, each in own_fields.items()}
        return lambda *given: assemble(
            kind,
            [each(*given) for each in items],
            {name: each(*given) for name, each in fields.items()},
        )
