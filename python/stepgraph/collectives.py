"""Collectives, and data-parallel training on them. docs/collectives.md says what each one does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, TypedDict

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepgraph import _native
from stepgraph._native import Report, Work
from stepgraph.errors import InputError
from stepgraph.follow import stock_groups
from stepgraph.models import buffers_beside
from stepgraph.optimizers import adopt, shard_in_compiled_steps

if TYPE_CHECKING:
    from typing_extensions import Unpack

Reduction = Literal["sum", "average", "min", "max"]
Tensors = Tensor | Iterable[Tensor]


class CallOptions(TypedDict, total=False):
    after: torch.Stream | torch.cuda.Event
    """What the collective follows, in place of the current stream."""
    timeout: float
    """In seconds, in place of the communicator's."""


class Coalesced:
    """Collectives for `Communicator.run` to launch as one. None may use what another writes."""

    def __init__(self) -> None:
        self.parts: list[tuple[str, Tensor | None, Tensor | None, str, int]] = []

    def all_reduce(self, tensors: Tensors, reduction: Reduction = "sum") -> "Coalesced":
        return self._in_place("all_reduce", tensors, reduction, 0)

    def reduce(self, tensors: Tensors, root: int, reduction: Reduction = "sum") -> "Coalesced":
        return self._in_place("reduce", tensors, reduction, root)

    def broadcast(self, tensors: Tensors, root: int) -> "Coalesced":
        return self._in_place("broadcast", tensors, "sum", root)

    def all_gather(self, output: Tensor, input: Tensor) -> "Coalesced":
        return self._add("all_gather", output, input)

    def reduce_scatter(
        self, output: Tensor, input: Tensor, reduction: Reduction = "sum"
    ) -> "Coalesced":
        return self._add("reduce_scatter", output, input, reduction)

    def all_to_all(self, output: Tensor, input: Tensor) -> "Coalesced":
        return self._add("all_to_all", output, input)

    def send(self, tensor: Tensor, peer: int) -> "Coalesced":
        return self._add("send", None, tensor, peer=peer)

    def receive(self, tensor: Tensor, peer: int) -> "Coalesced":
        return self._add("receive", tensor, None, peer=peer)

    def barrier(self) -> "Coalesced":
        return self._add("barrier", None, None)

    def _add(
        self,
        kind: str,
        output: Tensor | None,
        input: Tensor | None,
        reduction: str = "sum",
        peer: int = 0,
    ) -> "Coalesced":
        self.parts.append((kind, output, input, reduction, peer))
        return self

    def _in_place(self, kind: str, tensors: Tensors, reduction: str, root: int) -> "Coalesced":
        for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
            self._add(kind, tensor, None, reduction, root)
        return self


class Layers:
    """Collectives out of place and with gradients. The parts lie along the first dimension."""

    def __init__(self, native: _native.Communicator) -> None:
        self._layer = native.layer

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        return self._layer("all_reduce", tensor, reduction, 0)

    def reduce(self, tensor: Tensor, root: int, reduction: Reduction = "sum") -> Tensor:
        return self._layer("reduce", tensor, reduction, root)

    def broadcast(self, tensor: Tensor, root: int) -> Tensor:
        return self._layer("broadcast", tensor, "sum", root)

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self._layer("all_gather", tensor, "sum", 0)

    def reduce_scatter(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        return self._layer("reduce_scatter", tensor, reduction, 0)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        return self._layer("all_to_all", tensor, "sum", 0)


class Communicator:
    """A group of ranks. Use a collective's results only after its `wait` or `synchronize`."""

    def __init__(self, native: _native.Communicator) -> None:
        self.native = native
        self.rank = native.rank
        self.size = native.size
        self.device = native.device
        self.layers = Layers(native)

    @staticmethod
    def from_environment(
        *,
        device: torch.device | str | None = None,
        timeout: float = 600,
        high_priority: bool = True,
        stream: torch.Stream | None = None,
    ) -> "Communicator":
        """Joins the ranks that a launcher started, or makes one rank if there are none."""
        place = None if device is None else torch.device(device)
        return Communicator(
            _native.Communicator.from_environment(place, timeout, high_priority, stream)
        )

    @staticmethod
    def watching(group: "torch.distributed.ProcessGroup | None" = None) -> "Communicator":
        """The one that times an NCCL group's collectives in compiled steps, on the current GPU."""
        if not torch.distributed.is_initialized() or not torch.cuda.is_available():
            raise InputError("watching() needs a GPU, and init_process_group() before it.")
        stock_groups.install()
        gpu = torch.device("cuda", torch.cuda.current_device())
        native = _native.watch_stock_group(group or torch.distributed.group.WORLD, gpu)
        if native is None:
            raise InputError(f"This group's collectives cannot be captured on {gpu}.")
        return Communicator(native)

    @property
    def stream(self) -> torch.cuda.ExternalStream:
        """Where its eager collectives run."""
        if self.device.type != "cuda":
            raise InputError("A communicator on the CPU has no stream.")
        return torch.cuda.ExternalStream(self.native.stream, self.device)  # type: ignore[no-untyped-call]

    def run(self, group: Coalesced, **options: "Unpack[CallOptions]") -> Work:
        if unknown := options.keys() - CallOptions.__annotations__.keys():
            raise InputError(f"A collective has no option {unknown.pop()}. Use after or timeout.")
        after, timeout = options.get("after"), options.get("timeout")
        if isinstance(after, torch.cuda.Event):
            return self.native.run(group.parts, None, after.cuda_event, timeout)
        return self.native.run(group.parts, after, 0, timeout)

    def all_reduce(
        self, tensors: Tensors, reduction: Reduction = "sum", **options: "Unpack[CallOptions]"
    ) -> Work:
        return self.run(Coalesced().all_reduce(tensors, reduction), **options)

    def reduce(
        self,
        tensors: Tensors,
        root: int,
        reduction: Reduction = "sum",
        **options: "Unpack[CallOptions]",
    ) -> Work:
        return self.run(Coalesced().reduce(tensors, root, reduction), **options)

    def broadcast(self, tensors: Tensors, root: int, **options: "Unpack[CallOptions]") -> Work:
        return self.run(Coalesced().broadcast(tensors, root), **options)

    def all_gather(self, output: Tensor, input: Tensor, **options: "Unpack[CallOptions]") -> Work:
        return self.run(Coalesced().all_gather(output, input), **options)

    def reduce_scatter(
        self,
        output: Tensor,
        input: Tensor,
        reduction: Reduction = "sum",
        **options: "Unpack[CallOptions]",
    ) -> Work:
        return self.run(Coalesced().reduce_scatter(output, input, reduction), **options)

    def all_to_all(self, output: Tensor, input: Tensor, **options: "Unpack[CallOptions]") -> Work:
        return self.run(Coalesced().all_to_all(output, input), **options)

    def send(self, tensor: Tensor, peer: int, **options: "Unpack[CallOptions]") -> Work:
        return self.run(Coalesced().send(tensor, peer), **options)

    def receive(self, tensor: Tensor, peer: int, **options: "Unpack[CallOptions]") -> Work:
        return self.run(Coalesced().receive(tensor, peer), **options)

    def barrier(self, **options: "Unpack[CallOptions]") -> Work:
        return self.run(Coalesced().barrier(), **options)

    def exchange(self, text: str) -> list[str]:
        """Every rank's text, in rank order. Blocks the host, and uses no GPU."""
        return self.native.exchange(text)

    def split(self, color: int) -> "Communicator | None":
        """The sub-group of the ranks with this color, or None for a negative one."""
        native = self.native.split(color)
        return Communicator(native) if native else None

    def watch(self, stream: torch.Stream | None = None, label: str = "a watched graph") -> Work:
        """Puts a graph of your own, just launched on `stream`, under the timeout."""
        return self.native.watch(stream or torch.cuda.current_stream(self.device), label)

    @staticmethod
    @contextmanager
    def busy(work: str) -> Iterator[None]:
        """Inside it this rank does host work, such as "saving", and the others wait without limit.

        It covers all of the process's communicators. Any thread may enter it, and it nests.
        """
        with _native.busy(work):
            yield

    def enable_timing(self) -> None:
        self.native.enable_timing()

    def disable_timing(self) -> None:
        self.native.disable_timing()

    def on_complete(self, hook: Callable[[Report], object]) -> None:
        """Runs `hook`, on another thread, for each collective that ends. It turns timing on."""
        self.native.on_complete(hook)

    def check(self) -> None:
        """Raises CollectiveError if it has failed or is closed."""
        self.native.check()

    def close(self) -> None:
        self.native.close()


def average_gradients(
    parameters: Iterable[Tensor],
    communicator: Communicator,
    *,
    weight: Tensor | None = None,
    bf16: bool = False,
) -> None:
    """Replaces each gradient with its mean over the ranks, eagerly or in a compiled step.

    `weight` is this rank's count of real rows, on the device. With `bf16` they travel as bfloat16.
    """
    listed = list(parameters)
    communicator.native.average_gradients(
        listed, weight, bf16, buffers_beside(listed, id(communicator))
    )


class Sharding:
    """Splits an optimizer's state across the ranks, for its executors. Make it before compiling."""

    def __init__(self, optimizer: Optimizer, communicator: Communicator) -> None:
        self._adopted = adopt(optimizer)
        self._adopted.shard(communicator.native)
        shard_in_compiled_steps(optimizer)

    def gather_state(self) -> None:
        """Makes the state whole on every rank, for `state_dict()` or an eager `step()`."""
        self._adopted.gather_state()
