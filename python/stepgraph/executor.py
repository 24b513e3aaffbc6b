"""What all executors have in common, and those that come from a step file."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from os import PathLike, fspath
from typing import Any

import torch
from torch import Tensor

from stepgraph import _native
from stepgraph.collectives import Communicator
from stepgraph.errors import InputError


class Replay:
    """A handle on one replay. Dropping it cancels nothing."""

    def __init__(self, native: _native.Replay, output: Any, device: torch.device) -> None:
        self._handle = native
        self._device = device
        self.output: Any = output
        """What the step returned. Work on the replay's stream may use it at once."""

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Orders `stream`, or else the current one, after the replay, and returns at once."""
        if self._device.type == "cuda":
            self._handle.wait(stream or torch.cuda.current_stream(self._device))

    def synchronize(self) -> None:
        """Blocks the host until the replay has ended."""
        self._handle.synchronize()

    def done(self) -> bool:
        return self._handle.done()

    def duration(self) -> float:
        """Its seconds on the device. An error if timing was off, or it has not ended."""
        return self._handle.duration()

    def collectives(self) -> list[_native.Report]:
        """A report for each, if the executor or a communicator had timing on."""
        return self._handle.collectives()

    def on_complete(self, hook: Callable[[_native.Report], object]) -> None:
        """Runs `hook` once, on another thread, after the GPU has finished or the replay failed."""
        self._handle.on_complete(hook)


class Executor(ABC):
    """A compiled step. Make one with `stepgraph.compile` or `Executor.from_yaml`."""

    _handle: _native.Executor | _native.Follower

    @staticmethod
    def from_yaml(
        file: str | PathLike[str],
        *,
        device: torch.device | str | None = None,
        overrides: Iterable[str] = (),
        communicator: Communicator | None = None,
        exclusive_weights: bool = False,
    ) -> "StepFile":
        """Loads and compiles a step file. An override is as for `--set`: `optimizer.lr=3e-4`."""
        place = None if device is None else torch.device(device)
        group = communicator.native if communicator else None
        native = _native.Executor.from_yaml(
            fspath(file), place, list(overrides), group, exclusive_weights
        )
        for note in native.notes():
            logging.getLogger("stepgraph").warning(note)
        return StepFile(native)

    @abstractmethod
    def replay(self, *arguments: Any) -> Replay:
        """Runs the step as one graph launch on the current stream, with no wait for the GPU."""

    @abstractmethod
    def verify(self, steps: int = 3) -> list[_native.Comparison]:
        """Runs steps eagerly and as replays, compares them, and puts everything back.

        Raises Error at a difference. Returns, for each kind of result, the comparison that came
        closest to its bound.
        """

    def __call__(self, *arguments: Any) -> Any:
        """As `replay`, and returns what the step returns."""
        return self.replay(*arguments).output

    def synchronize(self) -> None:
        """Waits until all replays so far have ended."""
        self._handle.synchronize()

    def whole_steps(self) -> int:
        """Waits, and returns how many steps the weights have had. Call it before saving.

        After a collective has failed, it raises Error if they are not those of a whole step.
        """
        return self._handle.whole_steps()

    @abstractmethod
    def skipped_updates(self) -> int:
        """Waits, and returns how many updates a GradScaler or a guard has called off."""

    def stats(self) -> _native.Stats:
        """How many calls ran in each way, and what kept them from running faster."""
        return self._handle.stats()

    def enable_timing(self) -> None:
        self._handle.enable_timing()

    def disable_timing(self) -> None:
        self._handle.disable_timing()

    def explain(self, variant: int = 0) -> str:
        """A variant's calls, streams, buckets and memory, and what compiling has assumed."""
        return self._handle.explain(variant)

    def dot(self, variant: int = 0) -> str:
        """Its plan as a Graphviz graph."""
        return self._handle.dot(variant)

    def program(self, variant: int = 0) -> str:
        """Its program's text form."""
        return self._handle.program(variant)

    def trace(self, variant: int = 0) -> str:
        """Waits, and returns its last replay as JSON for Perfetto. It needs `timeline=True`."""
        return self._handle.trace(variant)

    def profile(self, variant: int = 0) -> str:
        """Likewise, as a table of its calls beside the device's limits, the largest gap first."""
        return self._handle.profile(variant)

    @property
    def captures(self) -> int:
        """How many graphs it has: one for each variant."""
        return self._handle.captures()

    @property
    def device(self) -> torch.device:
        return self._handle.device()


class StepFile(Executor):
    """Each replay takes the file's next batch, and gives the loss, or else the model's output."""

    _handle: _native.Executor

    def __init__(self, native: _native.Executor) -> None:
        self._handle = native

    def replay(self, *arguments: Any) -> Replay:
        if arguments:
            raise InputError("A step file's executor takes its own batches. Pass no arguments.")
        native = self._handle.replay()
        return Replay(native, native.outputs[0], self.device)

    def verify(self, steps: int = 3) -> list[_native.Comparison]:
        return self._handle.verify(steps)

    def skipped_updates(self) -> int:
        return self._handle.skipped_updates()

    def evaluate(self) -> _native.Evaluation | None:
        """On the held-out rows, if there are any. All ranks call it together."""
        return self._handle.evaluate()

    def state_dict(self) -> dict[str, Tensor]:
        """The model's own parameters and buffers, under PyTorch's names.

        Under `shard: parameters` all ranks call it together, and get whole copies on the CPU.
        """
        return self._handle.state_dict()

    def save(self, folder: str | PathLike[str]) -> None:
        """Waits, and writes a checkpoint to a new folder. All ranks call it together."""
        self._handle.save(fspath(folder))

    def load(self, folder: str | PathLike[str]) -> None:
        """Goes on from a checkpoint, or from the newest of a run."""
        self._handle.load(fspath(folder))

    @property
    def steps(self) -> int:
        """How many steps the run has had, with those of a checkpoint that it has loaded."""
        return self._handle.steps()
