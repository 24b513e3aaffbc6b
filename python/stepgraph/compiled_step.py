"""The executor that `compile` returns: it runs the step's host code, or skips it with a proof."""

import contextlib
import functools
import inspect
import sys
import time
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepgraph import _native
from stepgraph.errors import CollectiveError, Error, InputError
from stepgraph.executor import Executor, Replay
from stepgraph.follow import bypasses, kernels, updates, wrappers
from stepgraph.follow.host_inputs import call_with_uploads, has_host_tensors
from stepgraph.follow.rehearsal import Rehearsals
from stepgraph.models import using
from stepgraph.skip.bytecode import line_of
from stepgraph.skip.parts import Parts
from stepgraph.skip.proof import Prover, Skip, fitting, signature_of
from stepgraph.skip.stretch import Stretch
from stepgraph.skip.values import Arguments
from stepgraph.skip.whole import prove_step

MOST_REHEARSALS = 7

Call = tuple[tuple[Any, ...], dict[str, Any]]

_executors: "weakref.WeakSet[CompiledStep]" = weakref.WeakSet()


@functools.cache
def install() -> None:
    bypasses.install()
    wrappers.install()
    updates.install()
    swap = torch.utils.swap_tensors

    @functools.wraps(swap)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        """It refuses a tensor that anything else holds, and a proof does."""
        for executor in list(_executors):
            executor._forget_proofs()
        swap(t1, t2)  # type: ignore[no-untyped-call]

    torch.utils.swap_tensors = swap_tensors


def takes_nothing(step: Callable[..., Any]) -> bool:
    return (
        inspect.isfunction(step) or inspect.ismethod(step) or isinstance(step, functools.partial)
    ) and not inspect.signature(step).parameters


def may_meet_ranks() -> bool:
    """All ranks then rehearse equally often, since the step's host code may wait for the others."""
    is_launched = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_launched or _native.has_communicator()


def line_of_function(step: Any) -> str:
    code = getattr(step, "__code__", None)
    return line_of(code) if isinstance(code, types.CodeType) else ""


class CompiledStep(Executor):
    """It passes for the step, as under `functools.wraps`, and a call gives what the step gives."""

    is_compiled_step = True
    OWN_FIELDS = frozenset(
        {
            "_step",
            "_options",
            "_skip",
            "_handle",
            "_prover",
            "_stretch",
            "_parts",
            "_rehearsals",
            "_skipped",
            "_sharded",
            "_last",
            "_uploads_to",
        }
    )
    _handle: _native.Follower

    def __init__(self, step: Callable[..., Any], options: dict[str, Any], skip: bool) -> None:
        install()
        functools.update_wrapper(self, step, updated=())
        self._step = step
        self._options = options
        self._skip = skip
        self._handle = _native.Follower(**options)
        self._forget_proofs()
        self._rehearsals = Rehearsals(self._handle)
        self._skipped: dict[torch.device, Tensor] = {}
        self._sharded: set[_native.AdoptedOptimizer] = set()
        self._last: Call | None = None
        """Kept only once it has been prepared."""
        self._uploads_to: torch.device | None = None
        _executors.add(self)

    def _forget_proofs(self) -> None:
        self._prover = Prover(self._handle)
        self._stretch = Stretch(self._handle, self._step)
        self._parts = Parts(self._handle)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        try:
            if self._last is None:
                return self._call(arguments, options)
            if arguments or options:
                self._last = arguments, options
            if self._rehearsals.spare_states:
                self._rehearsals.give_states()
            if self._uploads_to is not None:
                return call_with_uploads(self._call, self._uploads_to, *self._last)
            return self._call(*self._last)
        except CollectiveError as error:
            self._recover(error)
            raise

    def _recover(self, error: CollectiveError) -> None:
        error.args = (f"{error}\n{self._handle.recover()}",)

    def synchronize(self) -> None:
        try:
            super().synchronize()
        except CollectiveError as error:
            self._recover(error)
            raise

    def _call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        given = None
        if options or not _native.are_bare_tensors(arguments):
            if not self._handle.can_call():
                return self._step(*arguments, **options)
            given = Arguments(arguments, options)
        tensors = given.tensors if given else arguments
        key = given.key if given else len(arguments)
        skip: Skip | None
        for skip in fitting(self._prover.skips.get(key, ()), tensors):
            if skip.holds(given):
                made = skip.part.replay(self._handle, tensors)
                if made is not None:
                    self._prover.hits += 1
                    return skip.build(made, given.containers if given else ())
        skip = None  # or it would keep tensors alive that have been replaced
        if not self._handle.can_call():
            return self._step(*arguments, **options)
        return self._follow(given or Arguments(arguments, options), arguments, options, self._skip)

    def _follow(
        self, given: Arguments, arguments: tuple[Any, ...], options: dict[str, Any], may_skip: bool
    ) -> Any:
        prover, signature = self._prover, signature_of(given)
        last_work = self._handle.taped()
        prover.drop_stale(given.key)
        kernels.install_if_imported()
        wrappers.install_if_imported()
        bypasses.find_extensions()
        updated: list[Tensor] | None = None if self._options["keep_gradients"] else []

        def at_end() -> None:
            for parameter in updated or ():
                parameter.grad = None

        def run() -> Any:
            updates.log.updated, updates.log.skipped = updated, self._skipped
            updates.log.sharded = self._sharded
            try:
                if may_skip and prover.is_due(signature):
                    return prove_step(prover, self._step, arguments, options, given, at_end)
                if not may_skip or prover.pays or self._rehearsals.is_under_way:
                    result = self._step(*arguments, **options)
                elif (with_stretch := self._stretch.step(last_work)) is not None:
                    result = with_stretch(*arguments, **options)
                else:
                    result = self._parts.run(functools.partial(self._step, *arguments, **options))
                at_end()
                return result
            finally:
                updates.log.updated = updates.log.sharded = None

        start = time.perf_counter()
        result = self._handle.call(run, given.tensors)
        if self._handle.was_one_graph():
            prover.note(given, signature)
        else:
            prover.forget(signature)
        if (obstacle := prover.obstacle) is not None and not self._handle.was_eager():
            seconds = time.perf_counter() - start
            self._handle.note_unskipped(
                obstacle.line or line_of_function(self._step),
                obstacle.what,
                obstacle.advice,
                seconds,
            )
        if (warning := self._handle.take_warning()) is not None:
            warnings.warn(f"stepgraph: {warning}", stacklevel=4)
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_step"), name)

    def __reduce__(self) -> Any:
        """A copy starts with no graphs."""
        found: object = sys.modules.get(self.__module__)
        for part in (name := getattr(self._step, "__qualname__", "")).split("."):
            found = getattr(found, part, None)
        return name if found is self else (CompiledStep, (self._step, self._options, self._skip))

    def prepare(self, /, *example: Any, **options: Any) -> None:
        """Rehearses such a call, so that the first real one is fast, and puts everything back.

        From now on a call without arguments takes the last ones again. All ranks of the step's
        communicators call it together.
        """
        try:
            self._rehearse_anywhere(example, options)
        except Exception as error:
            _native.excuse_from_agreement(str(error))
            raise
        self._handle.start_from_first_rank()
        self._last = self._last or (example, options)

    def _rehearse_anywhere(self, example: tuple[Any, ...], options: dict[str, Any]) -> None:
        """With the example where it is, or else on the GPU."""
        try:
            self._rehearse((example, options))
        except RuntimeError as error:
            device = self._options["device"] or self._options["likely_device"]
            is_misplaced = (
                device is not None and device.type == "cuda" and has_host_tensors(example, options)
            )
            if isinstance(error, Error) or not is_misplaced or self._uploads_to is not None:
                raise
            self._uploads_to = device
            self._rehearse((example, options))

    def _rehearse(self, call: Call, verify_steps: int = 0) -> None:
        def follow(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            self._follow(
                Arguments(arguments, options),
                arguments,
                options,
                self._skip and number > 0 and not verify_steps,
            )

        skipped, self._skipped = self._skipped, {}
        try:
            with self._rehearsals.one([self._step, call], verify_steps) as snapshot:
                for tensor in self._options["hidden_state"]:
                    self._handle.back_up(tensor)
                calls = max(MOST_REHEARSALS, self._options["warmups"])
                have_agreed = verify_steps > 0
                for number in range(calls):
                    proofs = self._prover.proofs
                    try:
                        with (
                            snapshot.guarding_iterators(),
                            contextlib.nullcontext() if have_agreed else using(snapshot.models),
                        ):
                            call_with_uploads(
                                follow, self._uploads_to, *call
                            ) if self._uploads_to else follow(*call)
                    except Exception as error:
                        # The user would make only the first call. A schedule may end with it.
                        if number == 0 or isinstance(error, Error):
                            raise
                        if not have_agreed:
                            self._handle.compare_ranks(True)
                        break
                    have_agreed = have_agreed or self._handle.compare_ranks(number == calls - 1)
                    may_be_proven = self._skip and not verify_steps and self._handle.was_one_graph()
                    is_proving = (
                        may_be_proven
                        and self._prover.obstacle is None
                        and proofs == self._prover.proofs
                    )
                    if not (self._handle.was_eager() or is_proving or may_meet_ranks()):
                        break
        finally:
            self._skipped = skipped

    def replay(self, /, *arguments: Any, **options: Any) -> Replay:
        """The same call, with a handle."""
        results = []
        native = self._handle.with_handle(lambda: results.append(self(*arguments, **options)))
        return Replay(native, results.pop(), self.device)

    def verify(self, steps: int = 3) -> list[_native.Comparison]:
        if self._last is None and takes_nothing(self._step):
            self.prepare()
        if steps < 1 or self._last is None:
            raise InputError(
                "verify needs 1 or more steps, and an example. Call prepare with one first."
            )
        self._rehearse(self._last, steps)
        return self._rehearsals.comparisons

    def skipped_updates(self) -> int:
        return sum(map(int, self._skipped.values()))

    def explain(self, variant: int | None = None) -> str:
        """How the calls have run, with the reasons, and the plan of each graph or of one."""
        return self._with_graph().explain(variant)

    def dot(self, variant: int = 0) -> str:
        return self._with_graph().dot(variant)

    def program(self, variant: int = 0) -> str:
        return self._with_graph().program(variant)

    def _with_graph(self) -> _native.Follower:
        """A step that takes no arguments needs no example to show its plan before it is called."""
        is_new = self._last is None and self._handle.whole_steps() == 0
        if is_new and takes_nothing(self._step) and not may_meet_ranks():
            self.prepare()
        return self._handle
