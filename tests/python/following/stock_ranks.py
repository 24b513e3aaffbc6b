"""One rank of test_stock_distributed_training_equals_eager. It runs every program in this file."""

import contextlib
import copy
import functools
import queue
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn.functional import binary_cross_entropy, cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import stepgraph
from following.harness import assert_same, like_eager
from following.learner import Learner, momentum_sgd
from following.stock_group import join_stock_group

device = join_stock_group(sys.argv[1])
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(device.type, (ranks,))
programs = []


def program(function=None, *, ends="followed", tolerance=1e-4):
    if function is None:
        return lambda function: program(function, ends=ends, tolerance=tolerance)
    programs.append(like_eager(function, ends=ends, tolerance=tolerance))
    return function


def spread(wrap, *layers, optimizer=momentum_sgd):
    """A learner whose model has been through `wrap`. Its batches differ from rank to rank."""
    learner = Learner(device, *layers)
    learner.model = wrap(learner.model)
    learner.optimizer = optimizer(learner.model.parameters())
    torch.manual_seed(10 + rank)
    return learner


def whole_weights(learner):
    return [each.full_tensor().detach() for each in learner.model.parameters()]


@program
def replicas_with_buffers_and_lone_shapes(compile):
    learner = spread(DistributedDataParallel, nn.Linear(8, 8), nn.BatchNorm1d(8))
    run = compile(learner.step)
    sizes = [6] * 8 + [4 + rank, 6, 4 + rank, 7 * rank + 2] + [4 + rank] * 4
    return [run(*learner.batch(rows)) for rows in sizes], learner.state()


@program
def replicas_that_accumulate(compile):
    learner = spread(lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True))

    def step(x, y, is_last):
        with contextlib.nullcontext() if is_last else learner.model.no_sync():
            learner.error(x, y).backward()
        if is_last:
            learner.optimizer.step()
            learner.optimizer.zero_grad()

    run = compile(step)
    for number, batch in enumerate(learner.batches(16)):
        run(*batch, number % 2 == 1)
    return learner.state()


@program(tolerance=1e-3)  # a rounding can flip a bit of a 16-bit gradient
def replicas_with_a_hook(compile):
    learner = spread(DistributedDataParallel)
    learner.model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return learner.train(compile(learner.step))


@program
def moments_spread_over_the_ranks(compile):
    def optimizer(weights):
        return ZeroRedundancyOptimizer(weights, torch.optim.Adam, lr=0.01, eps=1e-3)

    learner = spread(DistributedDataParallel, optimizer=optimizer)
    return learner.train(compile(learner.step))


def shard(model, **options):
    for part in (model[0], model[-1], model):
        fully_shard(part, mesh=mesh, **options)
    return model


@program
def sharded_weights(compile):
    learner = spread(shard, optimizer=lambda weights: torch.optim.AdamW(weights, eps=1e-3))
    return learner.feed(compile(learner.step)), whole_weights(learner)


@program(tolerance=2e-2)
def sharded_weights_in_bfloat16(compile):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    learner = spread(lambda model: shard(model, mp_policy=policy, reshard_after_forward=False))
    return learner.feed(compile(learner.step)), whole_weights(learner)


@program
def layers_split_over_the_ranks(compile):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    learner = spread(lambda model: parallel.parallelize_module(model, mesh, plan))
    torch.manual_seed(0)
    return learner.feed(compile(learner.step)), whole_weights(learner)


@program
def every_kind_of_collective(compile):
    def step(x):
        parts, last = list((x * 2).chunk(ranks)), ranks - 1
        made = [[torch.empty_like(parts[0]) for _ in parts] for _ in range(2)]
        scattered, summed, swapped = map(torch.empty_like, (parts[0], parts[0], x))
        reduced, copied = x + 1, x + 2
        works = [
            dist.all_gather(made[0], parts[1], async_op=True),
            dist.all_to_all_single(swapped, x, async_op=True),
        ]
        dist.gather(parts[0], made[1] if rank == last else None, last)
        dist.scatter(scattered, parts if rank == 0 else None, 0)
        dist.reduce_scatter_tensor(summed, x.exp())
        dist.reduce(reduced, last, dist.ReduceOp.MIN)
        dist.broadcast(copied, last)
        for work in works:
            work.wait()
        product = functional.all_reduce(x, "product", mesh) + 1
        at_root = [made[1], reduced] if rank == last else None
        return made[0], scattered, summed, swapped * 3, copied, product, at_root

    run = compile(step)
    torch.manual_seed(rank)
    return [run(torch.randn(2 * ranks, 3, device=device)) for _ in range(8)]


@program
def a_wait_at_the_store_after_a_collective(compile):
    store = dist.PrefixStore(type(compile).__name__, dist.group.WORLD.get_group_store())
    calls = []

    def step(x):
        total = x * 2
        dist.all_reduce(total)
        calls.append(f"call {len(calls)}")
        if rank == 0:
            store.set(calls[-1], repr(total.tolist()))
        return store.get(calls[-1]), total

    run = compile(step)
    return [run(torch.full((2,), float(number), device=device)) for number in range(8)]


@program(ends="eager")
def messages_round_a_collective(compile):
    """On the CPU the first rank is in the collective while the second still waits for a message."""

    def step(x):
        total, got = x + 1, torch.zeros_like(x)
        work = dist.all_reduce(total, async_op=True) if rank == 0 and x.is_cpu else None
        if rank < 2:
            dist.send(x * 2, 1) if rank == 0 else dist.recv(got, 0)
        (work or dist.all_reduce(total, async_op=True)).wait()
        return total + got

    run = compile(step)
    return [run(torch.full((2,), float(number), device=device)) for number in range(6)]


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@program
def replicas_that_recompute(compile):
    wrap = functools.partial(DistributedDataParallel, bucket_cap_mb=1e-5)
    learner = spread(wrap, Recomputed(nn.Linear(8, 8), nn.Dropout(0.2)))
    return learner.train(compile(learner.step))


def meet_a_bad_label(compile, learner):
    """A GPU would not recover from it."""
    run = compile(lambda x, y: learner.descend(cross_entropy(learner.model(x), y)))
    losses = []
    for number, (x, y) in enumerate(learner.batches(12)):
        if number == 8 and x.is_cpu:
            with pytest.raises(IndexError):
                run(x, y.argmax(1) + 9)
        losses.append(run(x, y.argmax(1)))
    return losses


@program
def replicas_that_meet_a_bad_label(compile):
    return meet_a_bad_label(compile, spread(DistributedDataParallel))


@program
def replicas_that_meet_a_bad_value_in_their_second_call(compile):
    learner = spread(functools.partial(DistributedDataParallel, bucket_cap_mb=1e-5))
    run = compile(
        lambda x, y: learner.descend(binary_cross_entropy(learner.model(x).sigmoid(), y.sigmoid()))
    )
    first = learner.feed(run, 1)
    if rank == 1 and device.type == "cpu":
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            run(*(each * torch.nan for each in learner.batch()))
    return first, learner.train(run)


@program
def shards_that_meet_a_bad_label(compile):
    return meet_a_bad_label(compile, spread(shard, nn.Linear(8, 8)))


def sharded_from_a_cold_start(compile):
    """DTensor works each call out on fake tensors once, and Adam's numbers are new in each step."""
    torch.manual_seed(0)
    learner = Learner(device, nn.Linear(8, 1), nn.Linear(1, 8))  # a shard of one row is empty
    learner.model = shard(learner.model)
    learner.optimizer = torch.optim.AdamW(learner.model.parameters(), lr=0.013, eps=1e-3)
    run = compile(learner.step)
    losses = learner.feed(run)
    counts = [each["step"] for each in learner.optimizer.state.values()]
    return run, (losses, counts, whole_weights(learner))


run, results = sharded_from_a_cold_start(stepgraph.compile)
assert_same(results, sharded_from_a_cold_start(lambda step: step)[1])
assert run.stats().replayed >= 3 and run.stats().captures == 1, run.stats()

for each in programs:
    each()


def with_an_example(compile, wrap):
    torch.manual_seed(0)
    learner = spread(wrap, nn.Linear(8, 8))
    example = learner.batch()
    with torch.no_grad():
        learner.error(*example)  # which leaves the outermost weights gathered
    losses = learner.feed(compile(learner.step, example))
    return losses, whole_weights(learner) if wrap is shard else learner.state()


for wrap in (DistributedDataParallel, shard):
    assert_same(with_an_example(stepgraph.compile, wrap), with_an_example(lambda f, _: f, wrap))

with pytest.raises(stepgraph.CompileError, match=r"static_graph.*Leave the example out"):
    with_an_example(
        stepgraph.compile, lambda model: DistributedDataParallel(model, static_graph=True)
    )

ones = torch.ones(3, device=device)
stepgraph.compile(dist.all_reduce, (ones,))
assert ones.tolist() == [1] * 3


def stall():
    """The last rank stops, and the others keep the weights and the counts of a whole step."""
    group = dist.new_group(timeout=timedelta(seconds=3))
    learner = spread(
        lambda model: DistributedDataParallel(model, process_group=group),
        optimizer=torch.optim.Adam,
    )
    run = stepgraph.compile(learner.step)
    learner.feed(run)
    before = copy.deepcopy((learner.model.state_dict(), learner.optimizer.state_dict()))
    if rank < ranks - 1:
        with pytest.raises(stepgraph.CollectiveError, match=r"Timed out.*Rank 1 never arrived"):
            run(*learner.batch())
    assert_same((learner.model.state_dict(), learner.optimizer.state_dict()), before, 0)
    dist.barrier()


def time_collectives():
    heard, run = queue.SimpleQueue(), stepgraph.compile(dist.all_reduce)
    watcher = stepgraph.Communicator.watching()
    for _ in range(6):
        run(torch.ones(5, device=device))
    run.synchronize()
    watcher.on_complete(heard.put)
    run.enable_timing()
    (replay := run.replay(torch.ones(5, device=device))).synchronize()
    (report,) = replay.collectives()
    for each in (report, heard.get(timeout=60)):
        assert (each.operation, each.bytes, each.captured) == ("allreduce", 20, True)
    with pytest.raises(stepgraph.InputError, match="only watches"):
        watcher.all_reduce(torch.ones(5, device=device))


stall() if device.type == "cpu" else time_collectives()
alive = stepgraph.compile(dist.all_reduce)
for _ in range(6):
    alive(torch.ones(2, device=device))
dist.destroy_process_group()
print("passed")
