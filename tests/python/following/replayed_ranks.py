"""One rank of test_replicas_are_replayed_and_notice_changes."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import stepgraph
from following.harness import like_eager
from following.learner import Learner
from following.stock_group import join_stock_group

device = join_stock_group(sys.argv[1])
rank, ranks = dist.get_rank(), dist.get_world_size()
WITH_BUFFERS = "replayed" if torch.__version__ < "2.12" else "followed"


def replica(**options):
    learner = Learner(device, nn.BatchNorm1d(8))
    gpus = None if device.type == "cpu" else [device]
    learner.model = DistributedDataParallel(learner.model, gpus, **options)
    torch.manual_seed(10 + rank)
    return learner


def halves_the_sum(state, bucket):
    state.append(bucket.index())
    return default_hooks.allreduce_hook(None, bucket).then(lambda summed: summed.value() / 2)


def evaluates(learner):
    with torch.no_grad():
        learner.model(learner.batch()[0])


def steps_by_itself(learner):
    learner.step(*learner.batch())


def leaves_a_forward_open(learner):
    learner.model(learner.batch()[0])


def replaces_a_buffer(learner):
    learner.model.module[2].running_mean = torch.full((8,), float(rank), device=device)


def replaces_the_gradients(learner):
    for each in learner.model.parameters():
        each.grad = torch.ones_like(each)


def wraps_anew(learner):
    learner.model._remove_autograd_hooks()
    learner.model = DistributedDataParallel(learner.model.module, bucket_cap_mb=1e-4)


def stops_syncing(learner):
    learner.model.require_backward_grad_sync = False


def stops_broadcasting(learner):
    learner.model.broadcast_buffers = False


def changes(compile, change, as_views):
    learner = replica(gradient_as_bucket_view=as_views)
    run, gradients = compile(learner.step), []
    results = learner.feed(run)
    change(learner)
    for batch in learner.batches(14):
        results.append(run(*batch))
        gradients.append([each.clone() for each in learner.gradients()])
    return results, gradients, learner.state()


for as_views in (False, True) if device.type == "cpu" else [True]:  # ranks take turns on a GPU
    for change in (
        *(evaluates, steps_by_itself, leaves_a_forward_open, replaces_a_buffer),
        *(replaces_the_gradients, wraps_anew, stops_syncing, stops_broadcasting),
    ):
        like_eager(changes, ends=WITH_BUFFERS)(change=change, as_views=as_views)


@like_eager
def hooks_come_late(compile):
    learner, seen = replica(), []
    accumulator = torch.autograd.graph.get_gradient_edge(learner.model.module[0].bias).node
    handles = []
    results = learner.train(
        compile(learner.step),
        lambda: handles.append(accumulator.register_hook(lambda *_: seen.append("bias"))),
        lambda: handles.pop().remove(),
        lambda: learner.model.register_comm_hook(seen, halves_the_sum),
    )
    return results, seen


@like_eager
def one_rank_has_more_batches(compile):
    learner = replica()
    run = compile(learner.step)
    results = learner.feed(run)
    with learner.model.join():
        results += learner.feed(run, 2 + 2 * rank)
    return results + learner.feed(run), learner.state()


@like_eager(ends="replayed")
def the_step_accumulates_and_sums_its_loss(compile):
    learner = replica(broadcast_buffers=False)

    def step(x, y):
        learner.optimizer.zero_grad()
        for index, pair in enumerate(zip(x.chunk(2), y.chunk(2), strict=True)):
            with learner.model.no_sync() if index == 0 else contextlib.nullcontext():
                loss = learner.error(*pair)
                loss.backward()
        learner.optimizer.step()
        total = loss.detach()
        work = dist.all_reduce(total, dist.ReduceOp.MAX, async_op=True)
        work.wait()
        dist.broadcast(total, 0)
        return total / dist.get_world_size()

    return learner.train(compile(step))


@like_eager
def one_rank_logs(compile):
    learner, log = replica(), []

    def step(x, y):
        loss = learner.step(x, y)
        if rank == 0:
            log.append(loss.item())

    return learner.train(compile(step)), log


def buckets_cost_no_copies():
    learner = replica(broadcast_buffers=False)

    def step(x, y):
        learner.error(x, y).backward()
        learner.optimizer.step()
        learner.optimizer.zero_grad()

    learner.feed(run := stepgraph.compile(step))
    after_reduction = run.program().partition("c10d::allreduce_")[2]
    assert "update_" in after_reduction and "copy_" not in after_reduction
    assert "aten::mul.out(" not in run.program()


buckets_cost_no_copies()
hooks_come_late()
one_rank_has_more_batches()
the_step_accumulates_and_sums_its_loss()
one_rank_logs()
dist.destroy_process_group()
print("passed")
