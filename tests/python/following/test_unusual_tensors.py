"""Tensor work that ordinary training does not have: other types, transforms and modes."""

import os
import subprocess
import sys

import pytest
import torch
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.functional import mse_loss
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from following.harness import like_eager
from following.learner import Learner, descend


@like_eager
def test_a_complex_weight_filters_a_spectrum(compile, device):
    gains = nn.Parameter(torch.randn(3, dtype=torch.complex64).to(device))
    optimizer = torch.optim.Adam([gains], 0.02)

    def step(x, y):
        spectrum = torch.fft.rfft(x).conj() * gains
        loss = mse_loss(torch.fft.irfft(spectrum, 3) + spectrum.imag, y)
        return descend(optimizer, loss), spectrum.detach().conj()

    return Learner(device).feed(compile(step), 14), gains


@like_eager(ends="eager")
def test_a_complex_factor_changes(compile, device):
    run, x = compile(lambda x, phase: x * phase + torch.rand_like(x)), torch.ones(4, device=device)
    return [run(x, 1j**call) for call in range(24)]


@like_eager
def test_results_go_to_out_arguments(compile, device):
    table = torch.zeros(3, 5, device=device)
    places = torch.zeros(5, dtype=torch.long, device=device)

    def step(x, _):
        torch.sum(x, 0, out=table[0])
        torch.max(x, 0, out=(table[1], places))
        torch.addcmul(table[2], table[0], table[1], value=0.1, out=table[2])
        return table.clone(), places + 1, torch.neg(x, out=x) is x, x

    return Learner(device).train(compile(step))


def test_several_out_arguments_leave_the_heap_whole():
    """Without its cache of freed blocks, glibc aborts soon after a write to one."""
    program = """
import torch, stepgraph
for _ in range(300):
    x, out = torch.randn(6, 5), (torch.zeros(5), torch.zeros(5, dtype=torch.long))
    def step(x):
        torch.max(x, 0, out=out)
        torch.sort(x[0], out=out)
        return out[0] + 1, out[1] + 1
    run = stepgraph.compile(step)
    assert all(run(x)[1].equal(x[0].argsort() + 1) for _ in range(3))
"""
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


@like_eager(ends="eager")
def test_an_empty_out_argument_is_resized(compile, device):
    def step(x, y):
        joined = x.new_empty(0)
        torch.cat([x, y], 1, out=joined)
        return joined.shape, joined * 2

    return Learner(device).train(compile(step))


@like_eager
def test_shapes_and_strides_change_in_place(compile, device):
    def step(x, _):
        doubled = (2 * x).t_().unsqueeze_(0)
        x.transpose_(0, 1)
        return doubled.shape, doubled + x, x.stride()

    run = compile(step)
    return Learner(device).train(lambda x, y: (run(x, y), x))


@like_eager
def test_memory_is_viewed_as_another_type(compile, device):
    def step(x, _):
        halved = x / 2
        halved.view(torch.int32).bitwise_and_(0x7FFF0000)
        return halved + 1

    return Learner(device).train(compile(step))


@like_eager(ends="eager")
def test_a_sparse_matrix_mixes_the_rows(compile, device):
    learner = Learner(device)
    links = (torch.rand(6, 6) < 0.4).float().to_sparse().to(device)
    run = compile(lambda x, y: learner.descend(mse_loss(links @ learner.model(x), y)))
    return learner.train(run, lambda: links.values().mul_(0.5))


@like_eager
def test_vmap_gives_a_gradient_for_each_row(compile, device):
    learner = Learner(device)
    weights = {name: each.detach() for name, each in learner.model.named_parameters()}

    def row_error(weights, x, y):
        return mse_loss(func.functional_call(learner.model, weights, x), y)

    def step(x, y):
        gradients = func.vmap(func.grad(row_error), (None, 0, 0))(weights, x, y)
        for name, rows in gradients.items():
            weights[name].sub_(rows.clamp(-0.3, 0.3).mean(0), alpha=0.1)

    return learner.train(compile(step))


@like_eager(ends="eager")
def test_the_caller_transforms_a_compiled_function(compile, device):
    run, learner = compile(lambda x: (x.sin() * x).sum()), Learner(device)
    plain = learner.feed(lambda x, _: run(x[0]))
    return plain, learner.feed(lambda x, _: (func.vmap(run)(x), func.grad(run)(x[0])))


@like_eager(ends="eager")
def test_derivatives_are_taken_forward(compile, device):
    learner = Learner(device)

    def step(x, _):
        with forward_ad.dual_level():
            output = learner.model(forward_ad.make_dual(x, x.cos()))
            return forward_ad.unpack_dual(output).tangent.detach()

    return learner.train(compile(step))


@like_eager
def test_saved_tensors_are_packed_by_hooks(compile, device):
    learner = Learner(device)

    def step(x, y):
        with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
            loss = learner.error(x, y)
        return learner.descend(loss)

    return learner.train(compile(step))


class Doubling(torch.Tensor):
    """Its `tanh` is twice the usual."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return 2 * result if function is torch.tanh else result


@like_eager(ends="eager")
def test_an_argument_becomes_a_subclass_of_tensor(compile, device):
    learner, run = Learner(device), compile(lambda x, _: torch.tanh(x) + 1)
    return learner.feed(run), learner.feed(lambda x, y: run(x.as_subclass(Doubling), y))


class SineForTanh(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return (torch.sin if function is torch.tanh else function)(*arguments, **(keywords or {}))


@like_eager(ends="eager")
def test_the_caller_enters_a_function_mode(compile, device):
    learner = Learner(device)
    run = compile(learner.step)
    before = learner.feed(run)
    with SineForTanh():
        return before, learner.feed(run), learner.state()


@like_eager
def test_the_caller_counts_the_flops_of_one_call(compile, device):
    learner = Learner(device)
    run = compile(learner.step)
    before = learner.feed(run)
    with FlopCounterMode(display=False) as counter:
        run(*learner.batch())
    return before, counter.get_total_flops(), learner.feed(run), learner.state()


@pytest.mark.parametrize("dtype", [torch.float64, torch.int16, torch.bool], ids=str)
@like_eager
def test_an_argument_changes_its_type(compile, device, dtype):
    learner, run = Learner(device), compile(lambda x: (x * 3).cumsum(0))
    return learner.feed(lambda x, _: run(x)), learner.feed(lambda x, _: run((4 * x).to(dtype)))


@like_eager(ends="eager")
def test_a_mode_that_the_step_enters_sees_nothing_from_before(compile, device):
    learner = Learner(device)

    def step(x, y):
        loss = learner.step(x, y).detach()
        with FlopCounterMode(display=False) as counter:
            loss = loss + (x @ x.T).sum()
        return loss, counter.get_total_flops()

    return learner.train(compile(step))


@like_eager(captures=1)
def test_shapes_are_worked_out_on_fake_tensors(compile, device):
    learner = Learner(device)

    def step(x, y):
        error = learner.error(x, y)
        with FakeTensorMode():
            shape = (torch.empty(x.shape).T @ torch.empty(y.shape)).shape
        return learner.descend(error / shape.numel())

    return learner.train(compile(step))
