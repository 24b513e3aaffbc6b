"""Tells stepgraph when a group of torch.distributed ends, since its graphs have to go first."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from stepgraph import _native, torch_compat
from stepgraph.follow.updates import replace


def announce(holder: Any, name: str, backends_of: Callable[[Any], list[Any]]) -> None:
    original = getattr(holder, name)

    @functools.wraps(original)
    def end(ending: Any, *arguments: Any, **options: Any) -> Any:
        _native.before_wait("the end of a process group")
        for backend in backends_of(ending):
            _native.before_stock_group_ends(backend, name == "abort")
        return original(ending, *arguments, **options)

    setattr(holder, name, end)


def start_coalescing(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """NCCL launches what follows as one group, and another rank may not be in a compiled step."""
    _native.before_wait("a group of collectives")
    if follower := _native.following():
        follower.keep_stock_collectives_eager()
    return original(*arguments, **options)


@functools.cache
def install() -> None:
    group = torch.distributed.ProcessGroup
    for name in ("shutdown", "abort"):
        announce(group, name, torch_compat.gpu_backends_of)
        for holder in set(torch_compat.stock_backends()):
            if name in vars(holder):
                announce(holder, name, lambda backend: [backend])
    replace(group, torch_compat.START_COALESCING, start_coalescing)
    _native.enable_stock_groups()
