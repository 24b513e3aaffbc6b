"""The private parts of torch that the package uses. Every release from 2.11 to 2.16 has them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributions import Distribution
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

# Attributes that a run for the compiler replaces, each with what holds it.
TOTAL_NORM = clip_grad, "_get_total_norm"
CLIP_WITH_NORM = clip_grad, "_clip_grads_with_norm_"
VALIDATES_ARGUMENTS = Distribution, "_validate_args"
START_SCALER = torch.GradScaler, "_lazy_init_scale_growth_tracker"
CHECK_SCALER = torch.GradScaler, "_check_scale_growth_tracker"

# Fields of a module, and the functions that a call of it passes through.
CHILDREN = "_modules"
MEMBERS = "_parameters", "_buffers", CHILDREN
FORWARD_HOOKS = "_forward_hooks", "_forward_pre_hooks"
MODULE_CALLS = "forward", "_call_impl"

TAKES_SCALE = "_step_supports_amp_scaling"
"""Set on an optimizer, it makes a GradScaler hand over its scale in place of reading it back."""


@contextmanager
def uploads_seen() -> Iterator[None]:
    """Otherwise torch.tensor(data, device="cuda") uploads where no observer sees it."""
    before = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)


def forget_unscaling(scaler: Any) -> None:
    scaler._per_optimizer_states.clear()


def note_step(optimizer: Optimizer) -> None:
    """Or a scheduler warns that it never stepped."""
    vars(optimizer)["_opt_called"] = True


def skip_capture_check(optimizer: Optimizer) -> None:
    vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None


def step_hooks(optimizer: Optimizer) -> tuple[dict[int, Callable[..., Any]], ...]:
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
