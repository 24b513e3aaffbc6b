"""Marks that a step can put on its parts."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepgraph import _native
from stepgraph.structure import Structure, flatten, rebuild


def as_is(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, computed without autograd or autocast.

    A compiled step captures what that puts on the current stream as it is, so it may launch kernels
    past the dispatcher. Pass it every tensor that it uses: all count as written. It is called again
    when the graph is captured, and on the CPU in each replay.
    """
    tensors: list[Tensor] = []
    inputs = flatten(arguments, tensors, "arguments to as_is")
    outputs: Structure = None

    def run(given: list[Tensor]) -> list[Tensor]:
        nonlocal outputs
        results: list[Tensor] = []
        outputs = flatten(function(*rebuild(inputs, iter(given))), results, "results of as_is")
        return results

    results = _native.as_is(run, tensors)
    return rebuild(outputs, iter(results))


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Names the calls inside it, and their backward calls, in errors and plans."""
    with _native.scope(name):
        yield


def tensors_within_reach(step: Callable[..., Any]) -> Iterator[Tensor]:
    """Those that a function names, directly or through a module, list or dict that it names."""
    function = inspect.unwrap(getattr(step, "__func__", step))
    values: list[Any] = [step, *getattr(getattr(step, "__self__", step), "__dict__", {}).values()]
    if inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        values += [*names.nonlocals.values(), *names.globals.values()]
    for value in values:
        if isinstance(value, torch.nn.Module):
            yield from (*value.parameters(), *value.buffers())
        if isinstance(value, dict):
            value = list(value.values())
        items = value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, Tensor))
