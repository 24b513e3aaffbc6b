"""The arena that a step's graphs share is no larger than they need, and gives way to eager work."""

import gc

import pytest
import torch

import stepgraph

MIB = 2**20
WIDTH = 1024


def tower(device):
    """Eager keeps eight large tensors for backward, and an optimised graph none."""
    weight = torch.ones(WIDTH, device=device, requires_grad=True)

    def step(x):
        y = x.expand(-1, WIDTH) * weight
        for _ in range(8):
            y = y.sin()
        return torch.autograd.grad(y.sum(), weight)[0]

    return step


def test_the_largest_plain_graph_is_optimised_early(device):
    run = stepgraph.compile(step := tower(device))
    for rows in [2, 3, 4, 5, 6] * 3:
        run(torch.rand(rows, 1, device=device))
    large, small = (torch.rand(rows, 1, device=device) for rows in (1000, 6))
    for _ in range(4):
        run(large)
    assert run.explain().count("It is plain") == 2
    for _ in range(64):
        run(large), run(small)
    assert run.explain().count("It is plain") == 1
    for x in (large, small):
        torch.testing.assert_close(run(x), step(x), rtol=1e-4, atol=0)


def test_a_new_shape_runs_where_eager_just_fits(gpu):
    run = stepgraph.compile(step := tower(gpu), disabled_passes=["loops"])
    batches = [torch.rand(rows, 1, device=gpu) for rows in (16384, 16000)]
    wanted = [step(x) for x in batches]
    gc.collect()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 1100 * MIB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        for index in [0] * 5 + [1] * 5 + [0, 1]:
            torch.testing.assert_close(run(batches[index]), wanted[index], rtol=1e-4, atol=0)
        assert run.stats().eager == 4
        with pytest.raises(torch.OutOfMemoryError):
            step(batches[0])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_large_inputs_go_when_their_graph_is_idle(device):
    run = stepgraph.compile(lambda x: x.cos().amax())
    small = torch.rand(8, device=device)

    def large_calls():
        for number in range(4):
            x = torch.full((10 * MIB,), float(number), device=device)
            torch.testing.assert_close(run(x), x[0].cos())

    large_calls()
    run(small)
    before = torch.cuda.memory_allocated()
    for _ in range(600):
        torch.testing.assert_close(run(small), small.cos().amax())
    if device.type == "cuda":
        assert torch.cuda.memory_allocated() < before - 32 * MIB
    large_calls()
    assert run.stats().captures == 2
