"""Skips one function that needs no autograd, such as an optimizer's `step`, in a followed step."""

from collections.abc import Callable
from typing import Any

from stepgraph import _native
from stepgraph.skip import footprint
from stepgraph.skip.footprint import Unprovable
from stepgraph.skip.proof import Prover, Run, Skip, fitting, signature_of
from stepgraph.skip.values import Arguments


class FunctionPart:
    """It stands in the function's place while the step runs."""

    is_compiled_step = True

    def __init__(self, follower: _native.Follower, function: Callable[..., Any]) -> None:
        self.function = self.__wrapped__ = function
        self.prover = Prover(follower)
        self.calls = self.last_skipped = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "function"), name)

    def __reduce__(self) -> Any:
        """A copy of its holder that is made in the step gets its own method."""
        return self.function.__reduce__()

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        prover = self.prover
        if _native.following() is not prover.follower or footprint.is_busy():
            return self.unskipped(arguments, options)
        self.calls += 1
        given = Arguments(arguments, options)
        for skip in fitting(prover.skips.get(given.key, ()), given.tensors):
            if skip.holds(given) and (
                made := skip.part.append(prover.follower, given.tensors, None)
            ):
                prover.hits += 1
                self.last_skipped = self.calls
                return skip.result(made[0], made[1], given)
        prover.drop_stale(given.key)
        signature = signature_of(given)
        if prover.is_due(signature):
            return self.prove(arguments, options, given)
        prover.note(given, signature)
        return self.unskipped(arguments, options)

    def unskipped(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return self.function(*arguments, **options)

    def prove(self, arguments: tuple[Any, ...], options: dict[str, Any], given: Arguments) -> Any:
        run = Run(self.prover, self.function, given, sees_gradients=True)

        def prove() -> None:
            run.check(arguments, options)
            if result is not None or "run_backward" in run.proven.reads.names:
                raise Unprovable("a closure")
            self.prover.add(given.key, Skip(run, run.finish([], []), run.template_of(result)))

        try:
            result = run.call(arguments, options)
            self.prover.attempt(prove)
            return result
        finally:
            run.close()
