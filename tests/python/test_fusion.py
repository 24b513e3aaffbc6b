"""Rare forms of the calls that are fused."""

import pytest
import torch
from torch.nn import functional

import stepgraph


def partly_written(x):
    room = torch.empty(8, device=x.device)
    room[:4] = x
    return room[:4] * 2 + torch.where(x > 100, room[4:] * 1, 0)


def looked_up_twice(x):
    ids = (x > 0).long()
    remap = torch.stack([ids[:1], ids[-1:] + 2])
    return functional.embedding(functional.embedding(ids, remap).squeeze(-1), x.view(4, 1))


STEPS = {
    "a fraction fills integers": lambda x: x * torch.full_like(x, 2.7, dtype=torch.long),
    "a number fills bools": lambda x: x * torch.full_like(x, 5, dtype=torch.bool),
    "narrow targets": lambda x: functional.binary_cross_entropy_with_logits(
        x * 1e5, (x > 0).half(), reduction="none"
    ),
    "a wide divisor": lambda x: x.half() / (x[-1] * 1e5),
    "bools with alpha": lambda x: torch.add(x > 0, x < 0, alpha=False),
    "partly written": partly_written,
    "looked up twice": looked_up_twice,
}


@pytest.mark.parametrize("name", STEPS)
def test_equals_eager(device, name):
    x = torch.tensor([-1.5, -0.25, 0.5, 2.0], device=device)
    result = stepgraph.compile(STEPS[name], x, check=False)(x)
    torch.testing.assert_close(result, STEPS[name](x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_batch_norm_keeps_its_digits_beside_an_outlier(device, quarters):
    def step(x):
        return functional.batch_norm(x, None, None, training=True)

    x = torch.randn(64, 2, 64, 64, device=device) * 0.01
    x[16 * quarters, :, 16 * quarters, 16 * quarters] = 30
    exact = step(x.double())
    assert (stepgraph.compile(step, x)(x) - exact).norm() < 1e-5 * exact.norm()


def test_a_profile_has_each_call_with_its_bytes_and_operations(device):
    weight = torch.ones(500, 500, device=device)

    def step(x):
        with stepgraph.scope("layer"):
            return (x @ weight).sin() * 2

    with pytest.raises(stepgraph.Error, match="option `timeline`"):
        stepgraph.compile(step, weight[:2]).profile()
    executor = stepgraph.compile(step, weight.clone(), timeline=True, topology="serial")
    executor()
    rows = [line.split(maxsplit=6) for line in executor.profile().splitlines()[2:-1]]
    assert {row[6]: row[4:6] for row in rows} == {
        "mm in layer": ["3.00", "0.25"],
        "sin+mul in layer": ["2.00", "0.00"],
    }
