"""Which optimizers a step may use, and their adoption."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepgraph import _native, torch_compat
from stepgraph.errors import CompileError, InputError
from stepgraph.guards import Access, Guard

_adopted: weakref.WeakValueDictionary[int, _native.AdoptedOptimizer] = weakref.WeakValueDictionary()


def rule_of(optimizer: Optimizer) -> str | None:
    """`SGD` or `Adam` if it steps as torch's own class does. AdamW is an Adam."""
    for kind in (torch.optim.SGD, torch.optim.Adam):
        if inspect.unwrap(type(optimizer).step) is inspect.unwrap(kind.step):
            differentiable = any(group.get("differentiable") for group in optimizer.param_groups)
            return None if differentiable else kind.__name__
    return None


def adopt(optimizer: Optimizer) -> _native.AdoptedOptimizer:
    """All executors of one optimizer share the result, which keeps the optimizer alive."""
    rule = rule_of(optimizer)
    if rule is None:
        raise InputError(
            f"stepgraph has no update for {type(optimizer).__name__}. Use SGD, Adam or AdamW."
        )
    wrapper = getattr(vars(optimizer).get("step"), "__code__", None)
    if "step" in vars(optimizer) and (
        not wrapper or wrapper.co_filename != torch.optim.lr_scheduler.__file__
    ):
        raise InputError(
            f"The step() of this {type(optimizer).__name__} has been replaced, and stepgraph's "
            "update would leave that out. Use register_step_post_hook, or put it in the step."
        )
    adopted = _adopted.get(id(optimizer))
    if adopted is None:
        on_device = any(
            each.get("fused") or each.get("capturable") for each in optimizer.param_groups
        )
        adopted = _adopted[id(optimizer)] = _native.AdoptedOptimizer(optimizer, rule, on_device)
    return adopted


def step_alone(optimizer: Optimizer, group: int, weight: Tensor, state: dict[str, Tensor]) -> None:
    """Torch's own update of one weight and its `state`, with the settings of that group.

    It runs no hook, and leaves `optimizer` as it is.
    """
    settings = dict(optimizer.param_groups[group])
    settings.update(params=[weight], lr=float(settings["lr"]))
    settings.update(capturable=False, foreach=False, fused=False)
    alone = object.__new__(type(optimizer))
    vars(alone).update(vars(optimizer), grad_scale=None, found_inf=None)
    vars(alone).update(param_groups=[settings], state=defaultdict(dict, {weight: state}))
    # While a step's host code runs, torch believes that it is being captured.
    torch_compat.skip_capture_check(alone)
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(alone)


def require_recordable(optimizer: Optimizer) -> None:
    """For one that is not adopted, just before it steps."""
    name = type(optimizer).__name__
    if not all(group.get("capturable") for group in optimizer.param_groups):
        if rule_of(optimizer):
            advice = "Name it in compile's `optimizers`"
        elif "capturable" in optimizer.defaults:
            advice = "Make it with capturable=True, or use SGD, Adam or AdamW"
        else:
            advice = "Use SGD, Adam, AdamW, or an optimizer that is capturable"
        raise CompileError(
            f"The step calls {name}.step(), whose settings and step counts a graph would freeze. "
            f"{advice}."
        )
    for group in optimizer.param_groups:
        if any(p.grad is not None and not optimizer.state.get(p) for p in group["params"]):
            raise CompileError(
                f"{name} makes its state in its first step, which a graph cannot do only once. "
                "Run one eager step before compiling."
            )


def guards_for(optimizer: Optimizer, line: str, adopted: bool) -> Iterator[Guard]:
    """One that runs as recorded has its settings and its state frozen in place too."""
    name = type(optimizer).__name__
    for hooks in torch_compat.step_hooks(optimizer):
        yield Guard(Access.LENGTH, hooks, None, len(hooks), f"the number of {name}'s hooks", line)
    if adopted:
        return
    fields = vars(optimizer)
    for field in ("param_groups", "state"):
        yield Guard(Access.ITEM, fields, field, fields[field], f"{name}.{field}", line)
    for group in optimizer.param_groups:
        for key, value in group.items():
            yield Guard(Access.ITEM, group, key, value, f"{name}'s {key}", line)
