"""What a proof knows of FSDP2 and DTensor, whose own code it does not watch.

That code changes nothing but FSDP2's objects, which are guarded whole, and tensors. Its streams and
events are idle between steps. What it calls of the user's is watched as usual.
"""

import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from stepgraph import torch_compat
from stepgraph.follow.shards import dtensor_class

TORCH = f"{Path(torch.__file__).parent}/"
SHARDING = tuple(TORCH + each for each in torch_compat.SHARDING_FILES)
NOT_SHARDING = tuple(TORCH + each for each in torch_compat.SHARDING_FILES_WITH_EFFECTS)
OWN = str(Path(__file__).parents[1])
STANDARD = sysconfig.get_path("stdlib")
GENERATED = {"__init__", "__eq__", "__hash__", "__repr__"}
"""What dataclasses compile from text."""


@cache
def is_sharding(filename: str) -> bool:
    return filename.startswith(SHARDING) and not has_effects(filename)


def has_effects(filename: str) -> bool:
    return filename.startswith(NOT_SHARDING)


@cache
def is_library(filename: str) -> bool:
    if filename.startswith((TORCH, OWN, "<frozen")):
        return not has_effects(filename)
    return filename.startswith(STANDARD) and "-packages" not in filename


def is_generated(frame: FrameType) -> bool:
    if frame.f_code.co_filename != "<string>":
        return False
    return frame.f_code.co_name in GENERATED or "_tuple_new" in frame.f_globals


def serves_sharding(frame: FrameType | None) -> bool:
    """Whether only torch and the standard library lie between it and that code."""
    while frame is not None and not is_sharding(frame.f_code.co_filename):
        code = frame.f_code
        if code.co_name == torch_compat.NEW_GROUP or not (
            is_library(code.co_filename) or is_generated(frame)
        ):
            return False
        frame = frame.f_back
    return frame is not None


def entries() -> list[Any]:
    """What leads to that code's autograd functions, and what flattens containers for it."""
    kinds = torch_compat.CONTAINER_KINDS.values()
    return [
        torch.autograd.function.BackwardCFunction,
        *(function for each in kinds for function in (each.flatten_fn, each.unflatten_fn)),
    ]


def is_state(kind: type) -> bool:
    return kind.__module__.startswith(torch_compat.SHARDED_STATES)


def used_fields(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    """A hook's handle leads to the count of all handles, which a skipped step may leave behind."""
    return [item for item in fields.items() if "hook_handle" not in item[0]]


class Gradients:
    """Those that a step leaves on DTensors, whose shards are results of its graph."""

    def __init__(self, reached: list[Tensor]) -> None:
        kind = dtensor_class()
        self._weights = [each for each in reached if type(each) is kind and each.is_leaf]
        self._before = [each.grad for each in self._weights]
        old = set(map(torch_compat.storage_address, shards_of(self._weights)))
        self.are_reached = bool(old) and any(
            type(each) is not kind and torch_compat.storage_address(each) in old for each in reached
        )
        """Whether the step also gets at one in another way, which may stop leading to `.grad`."""

    def changed(self) -> list[Tensor]:
        """The weights. Call it once, after the step."""
        before, self._before = self._before, []
        pairs = zip(self._weights, before, strict=True)
        return [each for each, old in pairs if each.grad is not old]


def shards_of(weights: list[Tensor]) -> list[Tensor]:
    return [torch_compat.local_tensor(each.grad) for each in weights if each.grad is not None]


def with_gradients(build: Callable[..., Any], weights: list[Tensor]) -> Callable[..., Any]:
    """`build` for results that end in the shards of these weights' gradients."""
    makers = [None if each.grad is None else torch_compat.maker_like(each.grad) for each in weights]
    count = len(makers) - makers.count(None)

    def build_all(made: list[Tensor], containers: Any) -> Any:
        shards = iter(made[len(made) - count :])
        for weight, make in zip(weights, makers, strict=True):
            weight.grad = make and make(next(shards))
        return build(made, containers)

    return build_all
