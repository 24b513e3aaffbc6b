"""One graph of a Python step: its guards, and the runs of the step that it is made from."""

import random
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepgraph import optimizers, torch_compat
from stepgraph.arguments import leaves_of, put_together
from stepgraph.errors import CompileError
from stepgraph.guards import Access, Guard, Guards
from stepgraph.models import using
from stepgraph.patches import Adopted, Patches
from stepgraph.reads import Reads
from stepgraph.structure import Structure, flatten

DRAWS = {"random", "randint", "uniform", "choice", "shuffle", "rand"}


def host_random_state() -> object:
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return random.getstate()
    _, words, place, *_ = numpy.random.get_state()
    return random.getstate(), words.tobytes(), place


def mode_guards(device: torch.device, asks_for_grad_mode: bool) -> Iterator[Guard]:
    """For the modes that the caller is in."""
    questions: list[tuple[Callable[..., Any], tuple[str, ...]]] = [
        (torch.is_autocast_enabled, (device.type,))
    ]
    if torch.is_autocast_enabled(device.type):
        questions.append((torch.get_autocast_dtype, (device.type,)))
    if asks_for_grad_mode:
        questions.append((torch.is_grad_enabled, ()))
    for ask, arguments in questions:
        yield Guard(Access.CALL, ask, arguments, ask(*arguments), f"torch.{ask.__name__}()", "")


class Variant:
    def __init__(
        self,
        number: int,
        inputs: Structure,
        tensors: int,
        step: Callable[..., Any],
        named: list[Optimizer],
        adopted: Adopted,
        device: torch.device,
    ) -> None:
        self.number = number
        self.outputs: Structure = None
        self.guards = Guards()
        self.used_distributions = False
        self.leaves = leaves_of(inputs, tensors)
        self._inputs = inputs
        self._step = step
        self._named = named
        self._adopted = adopted
        self._device = device
        self._reads: Reads | None = Reads(step)
        self._stepped: dict[Optimizer, str] = {}
        self._runs = 0

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Runs the step's host code once, for the compiler."""
        arguments = put_together(self._inputs, tensors)
        patches = Patches(self._adopted, self._device)
        draws = host_random_state()
        with patches.applied():
            if self._reads is None:
                result = self._step(*arguments)
            else:
                with self._reads.tracing(), using(self._reads.modules.values()):
                    result = self._step(*arguments)
        # The names tell the step's own draws from those of another thread.
        if (
            self._runs == 1
            and self._reads
            and self._reads.names & DRAWS
            and draws != host_random_state()
        ):
            raise CompileError(
                "The step draws from Python's or NumPy's random numbers, and a graph would keep "
                "one draw for good. Draw with torch on the step's device, or outside the step."
            )
        self._stepped = patches.stepped
        self.used_distributions |= patches.used_distributions
        if self._runs == 0:
            self._require_steps()
        results: list[Tensor] = []
        outputs = flatten(result, results, "results")
        if self._runs > 1 and outputs != self.outputs:
            raise CompileError(
                "The step returns something other than a tensor that differs from run to run, and "
                "its host code runs only while compiling. Return it as a tensor, or compute it "
                "outside."
            )
        self.outputs = outputs
        self._runs += 1
        return results

    def _require_steps(self) -> None:
        # A plain argument, or a later variant, may leave an update to another.
        if self.number > 0 or any(self.leaves.values()):
            return
        for optimizer in self._named:
            if optimizer not in self._stepped:
                raise CompileError(
                    f"The step never calls step() of the {type(optimizer).__name__} that "
                    "`optimizers` names. Call it, or leave it out."
                )

    def finish(self) -> None:
        """Once it has compiled: from now on it holds only while what it read stays the same."""
        if self._reads is None:
            return
        of_optimizers = (
            optimizers.guards_for(optimizer, line, optimizer in self._adopted)
            for optimizer, line in self._stepped.items()
        )
        modes = mode_guards(self._device, "is_grad_enabled" in self._reads.names)
        self.guards = Guards(chain(modes, self._reads.guards(), *of_optimizers))
        self._reads = None
        for optimizer in self._stepped:
            torch_compat.note_step(optimizer)

    def abandon(self) -> None:
        if self._reads is not None:
            self._reads.restore_tensors()
