"""The code written in C that is known to have no effect, and to read no state, that a proof misses.

It may change Python's containers, which are compared, call Python functions, which are watched,
and call torch's operators, which the follower sees. Whatever is not listed stops a proof.
"""

import builtins
import collections
import contextvars
import functools
import itertools
import math
import operator
import os
import re
import sys
import types
import typing
import weakref
from functools import cache
from typing import Any

import torch

from stepgraph import _native, torch_compat


def members(holder: Any, names: str) -> list[Any]:
    return [getattr(holder, name) for name in names.split() if hasattr(holder, name)]


C_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
)
CACHED_FUNCTION: type = type(functools.lru_cache(len))

CONTAINERS = {list, tuple, set, frozenset, collections.deque}
DICTS = {dict, collections.OrderedDict, collections.defaultdict}
CONSTANTS = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo),
    *(torch.iinfo, re.Pattern, types.CodeType, types.UnionType, types.GenericAlias, slice),
}

# Their methods are harmless, and so is making one. A proof that reaches an iterator fails there.
TYPES = {
    *CONTAINERS,
    *DICTS,
    *CONSTANTS,
    *(
        object,
        type,
        super,
        property,
        staticmethod,
        classmethod,
        enumerate,
        zip,
        reversed,
        map,
        filter,
    ),
    *(types.SimpleNamespace, types.MappingProxyType, types.GeneratorType, types.MethodType),
    *(types.FunctionType, types.ModuleType, functools.partial, operator.itemgetter, re.Match),
    *(contextvars.ContextVar, type({}.keys()), type({}.values()), type({}.items()), typing.Generic),
    *(each for each in vars(itertools).values() if isinstance(each, type)),
    *(
        each
        for each in vars(builtins).values()
        if isinstance(each, type) and issubclass(each, BaseException)
    ),
    *torch_compat.HARMLESS_TYPES,
}
READ_BY_NAME = {
    str.format,
    str.format_map,
    *members(object, "__dir__ __reduce__ __reduce_ex__ __getstate__"),
}

FUNCTIONS = {
    *members(
        builtins,
        "abs all any bin callable chr divmod format hash hex id isinstance issubclass iter",
    ),
    *members(builtins, "len max min next oct ord pow repr round sorted sum vars"),
    *(each for each in vars(math).values() if callable(each)),
    *(each for each in vars(operator).values() if isinstance(each, types.BuiltinFunctionType)),
    *members(sys.modules["_abc"], "_abc_instancecheck _abc_subclasscheck"),
    *members(sys, "exc_info getrecursionlimit intern"),
    contextvars.copy_context,  # backward hands it to its threads
    functools.reduce,
    os.fspath,
    # A collective that cannot wait on the tape stops the proof there.
    *(each.__func__ for each in members(_native.Communicator, "run layer average_gradients")),
    vars(_native.Work)["wait"].__func__,
    *torch_compat.HARMLESS_FUNCTIONS,
}

CALL_THEIR_FIRST = {
    *(map, filter, functools.reduce, functools.partial, collections.defaultdict),
    *members(itertools, "starmap takewhile dropwhile filterfalse"),
    *members(operator, "call"),
}

# Besides those that are named after an operator.
OF_TENSORS = {
    *("as_tensor", "bfloat16", "bool", "byte", "char", "cpu", "cuda", "dim", "double"),
    *("element_size", "float", "get_device", "half", "int", "is_complex", "is_conj"),
    *("is_contiguous", "is_floating_point", "is_inference", "is_neg", "long", "ndimension"),
    *("nelement", "new", "new_tensor", "numel", "short", "size", "stride", "tensor", "to", "type"),
    *("type_as", "_parse_to"),
}
SEE_STORAGE = {"as_strided", "as_strided_", "is_set_to", "set_", "storage_offset", "tolist"}


@cache
def is_operator(name: str) -> bool:
    if name.startswith("__"):
        return name not in ("__dlpack__", "__setstate__", "__new__")
    return name not in SEE_STORAGE and (name in OF_TENSORS or hasattr(torch.ops.aten, name))


@cache
def is_written_in_python(kind: type) -> bool:
    """Of the class itself, whatever its bases are. Its instances then have no hidden state."""
    own = (
        each
        for name, each in vars(kind).items()
        if name not in ("__dict__", "__weakref__")
        and (
            (isinstance(each, C_METHODS) and each.__objclass__ is kind)
            or (isinstance(each, types.BuiltinFunctionType) and each.__self__ is kind)
        )
    )
    is_heap_type, is_immutable = kind.__flags__ & 1 << 9, kind.__flags__ & 1 << 8
    return bool(is_heap_type) and not is_immutable and next(own, None) is None


def defining_class(kind: type, name: str) -> type:
    return next((each for each in kind.__mro__ if name in vars(each)), kind)


def is_harmless_method(kind: type, name: str) -> bool:
    if kind is torch_compat.TENSOR_BASE:
        return is_operator(name)
    if (kind, name) in torch_compat.HARMLESS_METHODS:
        return True
    return kind in TYPES and vars(kind).get(name) not in READ_BY_NAME


def is_harmless(called: Any) -> bool:
    """Whether calling it is. What it does in Python is watched there."""
    kind = type(called)
    if kind in (types.FunctionType, CACHED_FUNCTION, operator.itemgetter, weakref.ref):
        return True
    if kind is types.MethodType:
        return is_harmless(called.__func__)
    if kind is functools.partial:
        return is_harmless(called.func)
    if kind in C_METHODS or kind is types.MethodWrapperType:
        return is_harmless_method(called.__objclass__, called.__name__)
    if kind is types.BuiltinFunctionType:
        owner, name = called.__self__, called.__name__
        if called in FUNCTIONS:
            return True
        if name != "__new__" and any(
            getattr(space, name, None) is called for space in torch_compat.OPERATOR_SPACES
        ):
            return is_operator(name)
        if owner is None or isinstance(owner, types.ModuleType):
            return False
        # It may have been reached through super(), past methods that are written in Python.
        classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
        in_c = (each for each in classes if isinstance(vars(each).get(name), (*C_METHODS, kind)))
        return is_harmless_method(next(in_c, type(owner)), name)
    if isinstance(called, type):
        if type(called).__call__ is not type.__call__ and not is_written_in_python(
            defining_class(type(called), "__call__")
        ):
            return called in TYPES
        return all(each in TYPES or is_written_in_python(each) for each in called.__mro__)
    found = vars(defining_class(kind, "__call__")).get("__call__")
    return isinstance(found, types.FunctionType)


def is_harmless_call(called: Any, first: Any) -> bool:
    """`first` is its first argument, where it has one."""
    if called is torch_compat.SET_EVAL_FRAME:
        return first is None  # it turns torch.compile off for a while
    if called is vars:
        return type(first) is not object  # with none it gives the local variables
    calls_first = called is iter or any(called is each for each in CALL_THEIR_FIRST)
    return is_harmless(called) and not (calls_first and callable(first) and not is_harmless(first))
