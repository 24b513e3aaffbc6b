"""The ways past the dispatcher that need a followed step's waiting work to have run."""

import _thread
import functools
import gc
import os
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from stepgraph import _native, torch_compat
from stepgraph.follow import stock_groups
from stepgraph.follow.updates import replace


def methods(holder: Any, names: str) -> Iterator[tuple[Any, str]]:
    return ((vars(holder)[name], name) for name in names.split() if name in vars(holder))


def find_extensions() -> None:
    """The functions of a library that reads tensors through const pointers run eagerly."""
    if not (new := _native.new_const_readers()):
        return
    own = {Path(_native.__file__).name, "libstepgraph.so"}
    folder = Path(torch.__file__).resolve().parent
    foreign = {
        each
        for each in new
        if Path(each).name not in own and not Path(each).resolve().is_relative_to(folder)
    }
    if foreign:
        _native.run_extensions_eagerly(gc.get_objects(), foreign)


def wait_after_tape() -> None:
    """The rank that this one waits for may itself be waiting for a collective on the tape."""
    for holder, names in torch_compat.waits_for_ranks():
        for method, name in methods(holder, names):
            _native.run_tape_first(method, "other", f"{holder.__name__}.{name}()")
    original = torch.distributed.Work.wait

    def wait(work: Any, *arguments: Any, **options: Any) -> Any:
        if follower := _native.following():
            on_gpu = follower.device().type == "cuda"
            if on_gpu:
                follower.enter_stream()
            may_block = not on_gpu or follower.has_messages()
            if may_block and not (_native.is_put_off(work) or work.is_completed()):
                _native.before_wait("a wait for other ranks")
        return original(work, *arguments, **options)

    torch.distributed.Work.wait = wait  # type: ignore[assignment]


def order_streams(
    records: bool, original: Callable[..., None], event: Any, stream: Any = None
) -> None:
    """Streams that only order each other share one graph."""
    on = torch.cuda.current_stream() if stream is None else stream
    if follower := _native.following():
        follower.order_streams(on, event if records else None, lambda: original(event, on))


def install() -> None:
    if torch.distributed.is_available():
        wait_after_tape()
        stock_groups.install()
    replace(torch.cuda.Event, "record", functools.partial(order_streams, True))
    replace(torch.cuda.Event, "wait", functools.partial(order_streams, False))
    for method, name in methods(
        torch_compat.TENSOR_BASE, "tolist numpy untyped_storage const_data_ptr"
    ):
        _native.run_tape_first(method, "tensor", f"{name}()")
    for method, name in methods(
        torch.Generator, "get_state set_state clone_state manual_seed seed"
    ):
        _native.run_tape_first(method, "generator", f"the generator's {name}()")
    for holder, shown, names in torch_compat.DEVICE_BYPASSES:
        for method, name in methods(holder, names):
            _native.run_tape_first(method, "other", f"{shown}{name}()")

    # Another thread's calls are not seen, so what is handed to one has to be there.
    hand_overs = [
        *methods(type(threading.Lock()), "release __exit__"),
        *methods(queue.SimpleQueue, "put put_nowait"),
        *methods(_thread, "start_new_thread start_joinable_thread"),
    ]
    for method, _ in hand_overs:
        _native.run_tape_first(method, "other", "handing over to another thread")
    torch_compat.hide_keys_from_higher_order_operators(_native.is_in_step)
    os.register_at_fork(
        before=functools.partial(_native.before_wait, "a fork"),
        after_in_child=_native.stop_following,
    )
