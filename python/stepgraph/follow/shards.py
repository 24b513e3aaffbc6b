"""Updates DTensors through this rank's shards, since an optimizer treats each element alone."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph import _native, torch_compat


def dtensor_class() -> Any:
    """None until it is imported. This stands here since a proof refuses `sys.modules` elsewhere."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def are_laid_out_alike(rows: Sequence[Sequence[Any]], kind: Any) -> bool:
    """Each row has a weight, and then its gradient and its moments. Some have no DTensor."""
    return all(
        all(
            type(each) is kind
            and (each.device_mesh, each.placements) == (row[0].device_mesh, row[0].placements)
            for each in row
        )
        and not any(each.is_partial() for each in row[0].placements)
        for row in rows
        if kind in map(type, row)
    )


def update_group(
    name: str,
    settings: list[float],
    parameters: list[Tensor],
    gradients: list[Tensor],
    moments: list[list[Tensor]],
    steps: list[Tensor],
    *scaling: Tensor | None,
) -> bool:
    """False if torch has to do it."""
    kind = dtensor_class()
    if kind is None or kind not in map(type, parameters):
        return _native.update_group(name, settings, parameters, gradients, moments, steps, *scaling)
    rows = list(zip(parameters, gradients, *moments, strict=True))
    if any(each is not None for each in scaling) or not are_laid_out_alike(rows, kind):
        return False
    shards = [
        list(map(torch_compat.local_tensor, row) if type(row[0]) is kind else row) for row in rows
    ]
    own = [index for index, row in enumerate(shards) if row[0].numel() > 0]
    if not own:
        return False
    weights, own_gradients, *own_moments = map(list, zip(*(shards[i] for i in own), strict=True))
    idle = [index for index, row in enumerate(shards) if row[0].numel() == 0]
    own_steps = [steps[index] for index in own + idle] if steps else []
    if not _native.update_group(
        name, settings, weights, own_gradients, own_moments, own_steps, *scaling
    ):
        return False
    torch.autograd.graph.increment_version([each for each in parameters if type(each) is kind])
    return True
