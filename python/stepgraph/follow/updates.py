"""Puts stepgraph's update and clipping in place of torch's arithmetic, inside followed steps.

The stock `step()` still runs, with its hooks, its state and whatever a subclass adds.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph import _native, torch_compat
from stepgraph.follow.shards import update_group

Function = Callable[..., Any]
Group = Mapping[str, Any]


def numbers(*values: Any) -> list[float] | None:
    """None if one is a tensor, which the stock arithmetic reads where it is."""
    return None if any(isinstance(each, Tensor) for each in values) else list(map(float, values))


def adam_settings(group: Group) -> list[float] | None:
    common = group["lr"], group["weight_decay"], group["decoupled_weight_decay"], group["maximize"]
    return numbers(*common, *group["betas"], group["eps"], group["amsgrad"])


def sgd_settings(group: Group) -> list[float] | None:
    common = group["lr"], group["weight_decay"], False, group["maximize"]
    return numbers(*common, group["momentum"], group["dampening"], group["nesterov"])


class Update:
    """One that a step has made. `group` is whose settings it took, if a stock `step()` made it."""

    def __init__(
        self,
        group: dict[str, Any] | None,
        read: Callable[[Group], list[float] | None],
        settings: list[float],
    ) -> None:
        self.group, self.read, self.settings = group, read, settings

    def renewed(self) -> list[float] | None:
        """The group's settings now, unless they call for other work."""
        now = self.read(self.group) if self.group is not None else self.settings
        if now is None or self.read is adam_settings:
            return now
        return (
            now
            if [each == 0 for each in now[1:5]] == [each == 0 for each in self.settings[1:5]]
            else None
        )


CHANGING_SETTINGS = frozenset({"lr", "weight_decay", "betas", "eps", "momentum", "dampening"})
STOCK_STEPS = {inspect.unwrap(kind.step).__code__ for kind in (torch.optim.SGD, torch.optim.Adam)}


class Log(threading.local):
    updates: list[Update] | None = None
    """Kept while host code is being proven."""
    updated: list[Tensor] | None = None
    """Kept where gradients are cleared at the end."""
    sharded: set[_native.AdoptedOptimizer] | None = None
    """Those that the executor has stepped, during one of its calls."""
    norm: Tensor | None = None
    skipped: dict[torch.device, Tensor]
    """How many updates have been called off."""


log = Log()


def note(read: Callable[[Group], list[float] | None], settings: list[float]) -> None:
    if log.updates is not None:
        caller = sys._getframe(3)
        group = caller.f_locals["group"] if caller.f_code in STOCK_STEPS else None
        log.updates.append(Update(group, read, settings))


def adam(original: Function, *lists: Any, **given: Any) -> Any:
    if len(lists) != 6 or given.get("differentiable") or given.get("has_complex"):
        return original(*lists, **given)
    parameters, gradients, means, squares, largest, steps = lists
    settings = adam_settings(
        {"decoupled_weight_decay": False, "betas": (given["beta1"], given["beta2"]), **given}
    )
    moments = [means, squares, largest] if given["amsgrad"] else [means, squares]
    scaling = given.get("grad_scale"), given.get("found_inf")
    if log.updated is not None:
        log.updated += parameters
    if settings is None or not update_group(
        "adam", settings, parameters, gradients, moments, steps, *scaling
    ):
        return original(*lists, **given)
    return note(adam_settings, settings)


def sgd(original: Function, *lists: Any, **given: Any) -> Any:
    if len(lists) != 3 or torch.is_grad_enabled():
        return original(*lists, **given)
    parameters, gradients, buffers = lists
    settings = sgd_settings(given)
    moments = [buffers] if given["momentum"] != 0 else []
    scaling = given.get("grad_scale"), given.get("found_inf")
    if log.updated is not None:
        log.updated += parameters
    if (
        settings is None
        or (moments and any(each is None for each in buffers))
        or not update_group("sgd", settings, parameters, gradients, moments, [], *scaling)
    ):
        return original(*lists, **given)
    # Torch's own update for lists leaves its lookahead in the gradients.
    by_lists = given.get("foreach") or (given.get("foreach") is None and parameters[0].is_cuda)
    in_place = given["weight_decay"] == 0 and not given["maximize"] and not given.get("fused")
    if by_lists and in_place and moments and given["nesterov"]:
        torch_compat.add_each_(gradients, buffers, alpha=given["momentum"])
        return (
            log.updates.append(Update(None, sgd_settings, settings))
            if log.updates is not None
            else None
        )
    return note(sgd_settings, settings)


def count_if_skipped(found_inf: Tensor) -> None:
    if found_inf.device not in log.skipped:
        log.skipped[found_inf.device] = found_inf.new_zeros((), dtype=torch.int64)
    log.skipped[found_inf.device] += found_inf.sum() != 0


def scaled_step(
    original: Function, scaler: Any, optimizer: Any, *arguments: Any, **options: Any
) -> Any:
    result = original(scaler, optimizer, *arguments, **options)
    if scaler.is_enabled():
        for found_inf in torch_compat.found_infs(scaler, optimizer):
            count_if_skipped(found_inf)
    return result


# clip_grad_norm_ calls these two in a row, wherever the user imported it from.


def total_norm(original: Function, *arguments: Any, **options: Any) -> Any:
    if options or sys._getframe(2).f_code is not CLIPPING:
        return original(*arguments, **options)
    gradients, norm_type, error_if_nonfinite, _ = arguments
    is_ours = all(
        type(each) is Tensor
        and each.dtype == torch.float32
        and each.layout == torch.strided
        and each.device == gradients[0].device
        for each in gradients
    )
    if not gradients or not is_ours or float(norm_type) != 2 or error_if_nonfinite:
        return original(*arguments)
    log.norm = gradients[0].new_empty(())
    return log.norm


def clip(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    pending, log.norm = log.norm, None
    if pending is None:
        return original(*arguments, **options)
    parameters, limit, _, foreach = arguments
    if float(limit) >= 0 and len(set(map(id, parameters))) == len(parameters):
        pending.copy_(_native.clip_grad_norm(parameters, float(limit)))
        return None
    gradients = [each.grad for each in parameters if each.grad is not None]
    return original(
        parameters, limit, pending.copy_(torch.nn.utils.get_total_norm(gradients)), foreach
    )


CLIPPING = inspect.unwrap(torch.nn.utils.clip_grad_norm_).__code__


def replace(holder: Any, name: str, replacement: Function) -> None:
    original = getattr(holder, name)

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or _native.following() is None:
            return original(*arguments, **options)
        return replacement(original, *arguments, **options)

    setattr(holder, name, call)


def install() -> None:
    replace(sys.modules["torch.optim.adam"], "adam", adam)
    replace(sys.modules["torch.optim.sgd"], "sgd", sgd)
    replace(torch.GradScaler, "step", scaled_step)
    replace(*torch_compat.TOTAL_NORM, total_norm)
    replace(*torch_compat.CLIP_WITH_NORM, clip)
