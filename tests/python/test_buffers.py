"""Inputs, outputs, variants and memory."""

import gc
import random
import weakref
from collections import UserDict, defaultdict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import stepgraph
from training import Trainer, close, weight


def test_outputs_belong_to_their_replay(device):
    executor = stepgraph.compile(lambda x: 2 * x, (torch.zeros((), device=device),))
    outputs = [executor(torch.tensor(float(i), device=device)) for i in (1, 2, 3)]
    assert [each.item() for each in outputs] == [2, 4, 6]


def test_arguments_and_results_may_be_nested(device):
    pair = namedtuple("pair", "low high")

    def step(batch, mode):
        batch["seen"].add_(1)
        return {"range": pair(batch["x"][0].min(), batch["x"][1].max()), "mode": mode, "none": None}

    def batch(shift):
        return {
            "x": [torch.arange(3.0, device=device) + shift] * 2,
            "seen": torch.zeros(1, device=device),
        }

    executor = stepgraph.compile(step, (batch(0), "train"))
    given = batch(5)
    assert executor(given, "train") == {"range": pair(5, 7), "mode": "train", "none": None}
    assert given["seen"].item() == 1
    with pytest.raises(stepgraph.InputError, match=r"compiled for .*0\['seen'\]"):
        executor({"x": given["x"]}, "train")
    with pytest.raises(stepgraph.InputError, match="of type set"):
        executor({1}, "train")


@dataclass
class Sample:
    x: torch.Tensor
    extra: UserDict


class Row(list):
    pass


def test_containers_that_torch_does_not_know_reach_the_step_as_they_are(device):
    def step(sample):
        assert type(sample.extra) is UserDict and type(sample.extra["row"]) is Row
        return Sample(
            sample.x * sample.extra["scale"], UserDict(row=Row([sample.extra["row"][0] + 1]))
        )

    def sample(size=2, scale=2):
        x = torch.ones(2, device=device)
        return Sample(x, UserDict(scale=scale, row=Row([torch.zeros(size, device=device)])))

    executor = stepgraph.compile(step, (sample(),))
    result = executor(sample())
    assert (result.x.tolist(), result.extra["row"][0].tolist()) == ([2, 2], [1, 1])
    assert type(result.extra["row"]) is Row
    with pytest.raises(stepgraph.InputError, match=r"0\['extra'\]\['scale'\] is 2.0, .* for 2\."):
        executor(sample(scale=2.0))
    with pytest.raises(
        stepgraph.InputError, match=r"\['row'\]\[0\] is a float32 .* \[3\], .* \[2\]"
    ):
        executor(sample(size=3))


def test_a_size_a_packed_sequence_and_a_fresh_defaultdict_are_arguments():
    def step(size, packed, counts):
        return packed.data.sum() * size.numel() + counts["n"], size

    def arguments(n):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
        return torch.Size([2, 3]), packed, defaultdict(lambda: 0, n=torch.tensor(n))

    total, size = stepgraph.compile(step, arguments(1.0))(*arguments(2.0))
    assert (total.item(), type(size)) == (32, torch.Size)


def test_queued_replays_each_see_their_own_rate_and_host_batch(device):
    w = weight(0.0, device)
    optimizer = torch.optim.SGD([w], 1.0)

    def step(x):
        optimizer.zero_grad()
        (w * x).backward()
        optimizer.step()

    batch = torch.zeros(())
    executor = stepgraph.compile(step, (batch,), optimizers=[optimizer])
    for i in range(200):
        optimizer.param_groups[0]["lr"] = i % 7
        executor(batch.fill_(i))
    assert w.item() == -sum(i * (i % 7) for i in range(200))


def test_another_shape_needs_prepare(device):
    total = torch.zeros(3, device=device)
    executor = stepgraph.compile(lambda x: total.add_(x.sum(0)), (torch.ones(4, 3, device=device),))
    row = torch.ones(1, 3, device=device)
    with pytest.raises(stepgraph.InputError, match=r"Input 0 .*\[1, 3\].*\[4, 3\].*prepare"):
        executor(row)
    executor.prepare(row)
    assert executor(row).tolist() == [1, 1, 1]


def test_prepared_lengths_run_in_any_order(device):
    layer = nn.Linear(4, 4).to(device)
    inputs = [torch.randn(length, 4, device=device) for length in (16, 32, 64)]
    executor = stepgraph.compile(layer, (inputs[2],))
    for x in inputs:
        executor.prepare(x)
    for x in random.Random(0).choices(inputs, k=12):
        close(executor(x), layer(x).detach())
    assert executor.captures == 3
    with pytest.raises(stepgraph.InputError, match=r"\[65, 4\]"):
        executor(torch.randn(65, 4, device=device))


def test_weights_can_be_loaded_after_compiling(device):
    layer = nn.Linear(1, 1, bias=False).to(device)
    executor = stepgraph.compile(layer, (torch.full((1,), 3.0, device=device),))
    layer.load_state_dict({"weight": torch.tensor([[5.0]])})
    assert (executor().item(), executor.captures) == (15, 1)


def test_executors_own_their_memory_and_give_it_back(gpu):
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def step(x):
        return x @ x.T

    x = torch.randn(512, 4096, device=gpu)
    expected = step(x)
    survivor = stepgraph.compile(step, (x,))
    sizes = []
    for _ in range(50):
        stepgraph.compile(step, (x,))()
        sizes.append(reserved())
    assert sizes[-1] <= sizes[1] + 2**21
    close(survivor(), expected)


def test_an_executor_that_its_steps_owner_holds_is_collected(device):
    trainer = Trainer(device)
    trainer.executor = trainer.compile()
    trainer.executor()
    model = weakref.ref(trainer.model[0].weight)
    del trainer
    gc.collect()
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("executors", [1, 2])
def test_gradients_accumulate(device, executors):
    w = weight(0.0, device)
    optimizer = torch.optim.SGD([w], 0.1)

    def accumulate(x):
        (w * x / 4).backward()

    def update():
        optimizer.step()
        optimizer.zero_grad()

    def whole(xs):
        for x in xs:
            accumulate(x)
        update()

    xs = torch.arange(1.0, 5.0, device=device)
    step = whole
    if executors == 1:
        step = stepgraph.compile(whole, (xs,), optimizers=[optimizer])
    else:
        accumulate = stepgraph.compile(accumulate, (xs[0],))
        update = stepgraph.compile(update, optimizers=[optimizer])
    for expected in (-0.25, -0.5):
        step(xs)
        assert w.item() == pytest.approx(expected)
