"""Rare forms of the calls that are fused."""

import re

import pytest
import torch
from torch import nn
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


def with_a_masked_row(x):
    return x.masked_fill(x[..., :1] > 2, -torch.inf)


FUSED = {
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    "selu": functional.selu,
    "elu in place": lambda x: functional.elu_(x * 2, 0.5),
    "celu": lambda x: functional.celu(x, 2),
    "softplus": lambda x: functional.softplus(x, 2, 3),
    "mish": functional.mish,
    "logsigmoid": functional.logsigmoid,
    "prelu": lambda x: functional.prelu(x, x[0, :, 0, 0]),
    "glu": lambda x: functional.glu(x, 1),
    "abs": torch.abs,
    "clamp by tensors": lambda x: x.clamp(-x[0].abs(), x[1].abs()),
    "lerp by a tensor": lambda x: torch.lerp(x[0], x[1], x.tanh()),
    "huber": lambda x: functional.huber_loss(x[0], x[1], delta=2),
    "smooth l1": lambda x: functional.smooth_l1_loss(x[0], x[1], beta=2, reduction="none"),
    "group norm": lambda x: functional.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
    "plain group norm": lambda x: functional.group_norm(x[:, :, 0, 0], 1),
    "normalize": lambda x: functional.normalize(x, dim=1),
    "norm 1": lambda x: torch.linalg.vector_norm(x, 1),
    "variance": lambda x: x.var(-1, correction=0) + x.std(),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "amax": lambda x: x - x.detach().amax(-1, keepdim=True),
    "safe softmax": lambda x: torch._safe_softmax(with_a_masked_row(x), -1),
    "gather": lambda x: x.gather(-1, (x[..., :1] > 0).long() * 11),
    "scatter": lambda x: x.scatter(-1, (x[..., :1] > 0).long(), 7.0),
    "pad": lambda x: functional.pad(x, (2, -1, 0, 3), value=1.5),
    "repeat": lambda x: x[0].repeat(2, 1, 3, 2),
    "upsample": lambda x: functional.interpolate(x, scale_factor=(2, 4)),
    "average pool": lambda x: functional.avg_pool2d(x, (2, 3)),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_call_and_its_gradient_become_loops(device, name):
    x = (torch.randn(2, 4, 6, 12, device=device) * 4).round() / 2  # some lie on each kink
    x.requires_grad_()

    def step():
        y = FUSED[name](x)
        return y.detach(), *torch.autograd.grad(y, x, y.detach().cos())

    executor = stepgraph.compile(step, (), device=device, check=False)
    left = set(re.findall(r"^[^(]*aten::(\w+)", executor.program(), re.MULTILINE))
    assert left <= ({"elu_backward", "hardswish_backward"} if device.type == "cpu" else set())
    torch.testing.assert_close(executor(), step())


@pytest.mark.parametrize("length", [7, 100, 1000])
def test_rows_of_equal_values_have_no_deviation_and_no_gradient(device, length):
    x = torch.randn(50, 1, device=device).repeat(1, length).requires_grad_()

    def step():
        deviation = x.std(-1)
        return deviation.detach(), *torch.autograd.grad(deviation.sum(), x)

    executor = stepgraph.compile(step, (), device=device, check=False)
    assert "= aten::std" not in executor.program()
    assert not any(result.any() for result in executor())


@pytest.mark.parametrize(
    "loss", [functional.mse_loss, functional.huber_loss, functional.smooth_l1_loss]
)
def test_the_gradient_of_a_long_mean_in_fp16_equals_eager(device, loss):
    x = torch.randn(1 << 10, 3001, device=device, dtype=torch.half, requires_grad=True)

    def step():
        return torch.autograd.grad(loss(x, torch.zeros_like(x)) * 2**15, x)[0]

    torch.testing.assert_close(stepgraph.compile(step, (), device=device, check=False)(), step())


@pytest.mark.parametrize("disabled", [[], ["loops"]])
def test_group_norm_between_narrow_convolutions_equals_eager(device, disabled):
    model = nn.Sequential(
        nn.Conv2d(8, 24, 3), nn.GroupNorm(4, 24), nn.SiLU(), nn.Conv2d(24, 8, 3)
    ).to(device)

    def step(x):
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            loss = model(x).float().square().mean()
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())])

    x = torch.randn(3, 8, 13, 10, device=device)
    executor = stepgraph.compile(step, x, disabled_passes=disabled)
    assert ("= aten::native_group_norm(" in executor.program()) == bool(disabled)
    assert (executor(x) - step(x)).norm() < 2**-7 * step(x).norm()


def test_an_index_out_of_range_fails_the_replay():
    executor = stepgraph.compile(
        lambda x, index: x.gather(1, index), (torch.ones(2, 3), torch.zeros(2, 1).long())
    )
    with pytest.raises(Exception, match="out of bounds"):
        executor(torch.ones(2, 3), torch.tensor([[0], [3]]))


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
    executor = stepgraph.compile(
        step, weight.clone(), timeline=True, topology="serial", disabled_passes=["products"]
    )
    executor()
    rows = [line.split(maxsplit=6) for line in executor.profile().splitlines()[2:-1]]
    assert {row[6]: row[4:6] for row in rows} == {
        "mm in layer": ["3.00", "0.25"],
        "sin+mul in layer": ["2.00", "0.00"],
    }


@pytest.mark.parametrize(("heads", "width"), [(8, 32), (3, 10), (2, 11)])
def test_gathered_rows_are_summed_by_head_in_one_loop(device, heads, width):
    def step(nodes, edges):
        ends = [nodes.index_select(0, each) for each in edges]
        return (ends[0] * ends[1]).sum(2)

    run = stepgraph.compile(step, check=False)
    for _ in range(5):
        given = torch.randn(50, heads, width), torch.randint(50, (2, 40_000))
        given = [each.to(device) for each in given]
        torch.testing.assert_close(run(*given), step(*given))
    assert run.program().count("stepgraph::loops_") == 1
