"""What behaves differently in torch while a step's host code runs, on its thread alone."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepgraph import _native, optimizers, torch_compat
from stepgraph.errors import CompileError
from stepgraph.guards import MISSING
from stepgraph.sources import locate

Function = Callable[..., Any]
Adopted = dict[Optimizer, _native.AdoptedOptimizer]

_one_at_a_time = threading.RLock()


def refuse(message: str) -> Function:
    def call(*arguments: Any, **options: Any) -> None:
        raise CompileError(message.format(locate()))

    return call


def one_hot(original: Function, tensor: Tensor, num_classes: int = -1) -> Any:
    """As on a GPU, where it does not read the labels back to check them."""
    if num_classes < 0:
        return original(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


class Patches:
    """For one run. Afterwards its fields say what the step did."""

    def __init__(self, adopted: Adopted, device: torch.device) -> None:
        self.stepped: dict[Optimizer, str] = {}
        """Each with the line that stepped it."""
        self.used_distributions = False
        self._adopted = adopted
        self._device = device
        self._thread = threading.get_ident()
        self._undo = ExitStack()
        self._updating: Optimizer | None = None
        self._scalers: list[Any] = []
        self._pending_norm: Tensor | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        with _one_at_a_time, self._undo:
            self._patch_capture()
            self._patch_optimizers()
            self._replace(*torch_compat.TOTAL_NORM, self._total_norm)
            self._replace(*torch_compat.CLIP_WITH_NORM, self._clip)
            try:
                yield
            except BaseException:
                for scaler in self._scalers:
                    torch_compat.forget_unscaling(scaler)
                raise

    def _set(self, holder: Any, name: str, value: Any) -> None:
        before = vars(holder).get(name, MISSING)
        setattr(holder, name, value)
        if before is MISSING:
            self._undo.callback(delattr, holder, name)
        else:
            self._undo.callback(setattr, holder, name, before)

    def _replace(self, holder: Any, name: str, replacement: Function) -> None:
        """`replacement` gets the original first."""
        original = getattr(holder, name)

        @functools.wraps(original)
        def call(*arguments: Any, **options: Any) -> Any:
            if threading.get_ident() != self._thread:
                return original(*arguments, **options)
            return replacement(original, *arguments, **options)

        self._set(holder, name, call)

    def _patch_capture(self) -> None:
        # Libraries then skip their reads by the host, and take one path in all runs.
        self._replace(torch.cuda, "is_current_stream_capturing", lambda original: True)
        self._undo.enter_context(torch_compat.uploads_seen())
        self._set(*torch_compat.VALIDATES_ARGUMENTS, False)
        self._replace(Distribution, "__init__", self._make_distribution)
        waits = "The step waits for the GPU at {}, and a graph cannot. Move that out of the step."
        self._replace(torch.cuda, "synchronize", refuse(waits))
        parallel = (
            "The step calls DistributedDataParallel at {}, whose collectives stepgraph can neither "
            "order nor watch. Call the module itself, and stepgraph.average_gradients after "
            "backward."
        )
        self._replace(torch.nn.parallel.DistributedDataParallel, "forward", refuse(parallel))
        if self._device.type == "cpu":  # on a GPU these copy first, which the recorder sees
            self._replace(torch.nn.functional, "one_hot", one_hot)
            for name in ("tolist", "numpy"):
                reads = f"{name}() at {{}} hands the host values, and a graph cannot stop for that."
                self._replace(Tensor, name, refuse(reads + " Return the tensor instead."))

    def _make_distribution(self, original: Function, *arguments: Any, **options: Any) -> None:
        self.used_distributions = True
        original(*arguments, **options)

    def _patch_optimizers(self) -> None:
        scheduling = (
            "The step calls a scheduler's step() at {}, and its host code runs only while "
            "compiling. Move that out of the step: each replay reads the rate anew."
        )
        self._replace(torch.optim.lr_scheduler.LRScheduler, "step", refuse(scheduling))
        self._replace(*torch_compat.START_SCALER, self._start_scaler)
        self._replace(*torch_compat.CHECK_SCALER, self._note_scaler)
        self._undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        for optimizer in self._adopted:
            self._set(optimizer, "step", MethodType(self._step, optimizer))
            self._set(optimizer, torch_compat.TAKES_SCALE, True)
            for group in optimizer.param_groups:
                self._undo.callback(self._keep_settings, group, dict(group))
            self._undo.callback(vars(optimizer).pop, "grad_scale", None)
            self._undo.callback(vars(optimizer).pop, "found_inf", None)

    @staticmethod
    def _keep_settings(group: dict[str, Any], before: dict[str, Any]) -> None:
        changed = [
            key for key, value in before.items() if not is_same_setting(group.get(key), value)
        ]
        group.update(before)
        if changed:
            raise CompileError(
                f"The step changes its optimizer's {changed[0]}, and its host code runs only while "
                "compiling. Move the scheduler out of the step: each replay reads the settings "
                "anew."
            )

    @staticmethod
    def _start_scaler(original: Function, scaler: Any, device: torch.device) -> None:
        _native.unobserved(lambda: original(scaler, device))  # as if it had been made beforehand

    def _note_scaler(self, original: Function, scaler: Any, *arguments: Any) -> Any:
        self._scalers.append(scaler)
        return original(scaler, *arguments)

    def _before_step(self, optimizer: Optimizer, arguments: Any, options: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        self.stepped[optimizer] = locate()
        if optimizer not in self._adopted:
            optimizers.require_recordable(optimizer)
        elif optimizer is not self._updating:
            raise CompileError(
                f"At {locate()} the step calls a reference to {type(optimizer).__name__}.step that "
                "was taken before compiling. Write optimizer.step() there."
            )

    def _step(self, optimizer: Optimizer, closure: Function | None = None) -> Any:
        def update(optimizer: Optimizer, closure: Function | None) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            fields = vars(optimizer)
            self._adopted[optimizer].update(fields.get("grad_scale"), fields.get("found_inf"))
            return loss

        self._updating = optimizer
        try:
            return Optimizer.profile_hook_step(update)(optimizer, closure)  # runs its hooks
        finally:
            self._updating = None

    # clip_grad_norm_ calls these two in a row, wherever the user imported it from.

    def _total_norm(self, original: Function, *arguments: Any) -> Any:
        gradients, norm_type, error_if_nonfinite, _ = arguments
        is_ours = all(
            each.dtype == torch.float32 and each.device == self._device and not each.is_sparse
            for each in gradients
        )
        if not gradients or not is_ours or float(norm_type) != 2 or error_if_nonfinite:
            return original(*arguments)
        self._pending_norm = gradients[0].new_empty(())
        return self._pending_norm

    def _clip(self, original: Function, *arguments: Any) -> None:
        parameters, limit, norm, _ = arguments
        if self._pending_norm is None or norm is not self._pending_norm:
            original(*arguments)
        else:
            self._pending_norm.copy_(_native.clip_grad_norm(parameters, float(limit)))


def is_patched(optimizer: Optimizer) -> bool:
    """Whether its `step` is that of a run for the compiler."""
    method = getattr(vars(optimizer).get("step"), "__func__", None)
    return isinstance(getattr(method, "__self__", None), Patches)


def is_same_setting(one: Any, other: Any) -> bool:
    return one is other or (
        isinstance(one, int | float | str) and type(one) is type(other) and one == other
    )
