"""Skips a whole step: a call is then one launch."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepgraph.skip import sharding
from stepgraph.skip.footprint import Unprovable
from stepgraph.skip.proof import Prover, Run, Skip
from stepgraph.skip.values import Arguments

MOST_NODES = 64


def is_spent(node: Any) -> bool:
    try:
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                getattr(node, name)
    except RuntimeError:
        return True
    return False


def history_of(tensor: Tensor) -> str:
    """The name of its last node, if backward could not go through it again."""
    if not tensor.requires_grad:
        return ""
    waiting = deque([tensor.grad_fn] if tensor.grad_fn else [])
    for _ in range(MOST_NODES):
        if not waiting:
            break
        if is_spent(node := waiting.popleft()):
            return str(tensor.grad_fn and tensor.grad_fn.name())
        waiting += (each for each, _ in node.next_functions if each is not None)
    raise Unprovable(
        "a result that backward may still go through", "Call backward in the step, or detach it."
    )


def histories_of(tensors: list[Tensor], given: Arguments) -> list[str]:
    own = set(map(id, given.tensors))
    return ["" if id(each) in own else history_of(each) for each in tensors]


def prove_step(
    prover: Prover,
    step: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    given: Arguments,
    at_end: Callable[[], None],
) -> Any:
    """Runs it inside a followed call, and gives the prover a skip if it can."""
    run = Run(prover, step, given, sees_gradients=True, takes_shards=True)
    sharded = sharding.Gradients(run.reached)

    def prove() -> None:
        weights = sharded.changed()
        run.check(arguments, options)
        if sharded.are_reached:
            raise Unprovable(
                "a DTensor's gradient in a variable", "Take it from `.grad` each time."
            )
        template = run.template_of(result)
        tensors = template.release_tensors() + sharding.shards_of(weights)
        histories = histories_of(tensors, given)
        skip = Skip(run, run.finish(tensors, histories), template)
        if weights:
            skip.build = sharding.with_gradients(skip.build, weights)
        prover.add(given.key, skip)

    try:
        result = run.call(arguments, options)
        at_end()
        prover.attempt(prove)
        return result
    finally:
        run.close()
