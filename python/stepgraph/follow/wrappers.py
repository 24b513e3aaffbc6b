"""Changes what DistributedDataParallel and FSDP2 do on the host, where it would cost a graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepgraph import _native, torch_compat
from stepgraph.follow.updates import replace


def list_buffers(original: Callable[[Any], None], replica: Any) -> None:
    """Keeps the old lists where they have the same tensors, or a proof would see a change."""
    fields = vars(replica)
    before = {name: fields.get(name) for name in torch_compat.BUFFER_LISTS}
    original(replica)
    for name, old in before.items():
        if old is not None and identities(old) == identities(fields[name]):
            fields[name] = old


def identities(tensors: Any) -> list[tuple[Any, int]]:
    pairs = tensors.items() if isinstance(tensors, dict) else enumerate(tensors)
    return [(key, id(each)) for key, each in pairs]


def resize(
    on_tape: Callable[..., bool], original: Callable[[Tensor], None], tensor: Tensor
) -> None:
    if not on_tape(_native.following(), tensor):
        original(tensor)


@functools.cache
def install_for_sharding() -> None:
    module, follower = sys.modules[torch_compat.SHARDED_WEIGHTS], _native.Follower
    replace(module, "alloc_storage", functools.partial(resize, follower.allocate_storage))
    replace(module, "free_storage", functools.partial(resize, follower.free_storage))


def install_if_imported() -> None:
    if torch_compat.SHARDED_WEIGHTS in sys.modules:
        install_for_sharding()


def install() -> None:
    replace(*torch_compat.LIST_BUFFERS, list_buffers)
