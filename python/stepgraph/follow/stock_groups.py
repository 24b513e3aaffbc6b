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


def start_coalescing(original: Callable[..., None], group: Any, device_type: torch.device) -> None:
    """NCCL launches what follows as one. A batch of messages is one call on the tape."""
    follower = _native.following()
    if not (follower and _native.open_batch(follower, group, device_type)):
        original(group, device_type)


def end_coalescing(original: Callable[..., Any], group: Any, device_type: torch.device) -> Any:
    follower = _native.following()
    return (follower and _native.close_batch(follower)) or original(group, device_type)


@functools.cache
def install() -> None:
    group = torch.distributed.ProcessGroup
    for name in ("shutdown", "abort"):
        announce(group, name, torch_compat.gpu_backends_of)
        for holder in set(torch_compat.stock_backends()):
            if name in vars(holder):
                announce(holder, name, lambda backend: [backend])
    replace(group, torch_compat.START_COALESCING, start_coalescing)
    replace(group, torch_compat.END_COALESCING, end_coalescing)
    _native.enable_stock_groups()
