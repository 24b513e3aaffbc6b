"""One rank of test_messages_and_late_waits_equal_eager."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from following.harness import like_eager
from following.learner import Learner
from following.stock_group import join_stock_group

device = join_stock_group(sys.argv[1])
rank = dist.get_rank()
other = 1 - rank
on_cpu = device.type == "cpu"


def feed(run, *arguments, calls=12):
    return [
        run(torch.arange(4.0, device=device) * call + rank, *arguments) for call in range(calls)
    ]


def exchange(tensor):
    got = torch.empty_like(tensor)
    messages = [dist.P2POp(dist.isend, tensor, other), dist.P2POp(dist.irecv, got, other)]
    return got, dist.batch_isend_irecv(messages)


@like_eager
def a_pipeline_of_two_stages(compile):
    learner = Learner(device)
    if rank == 1:
        learner.model = nn.Linear(3, 3).to(device)
        learner.optimizer = torch.optim.Adam(learner.model.parameters())

    def first(x, y):
        learner.optimizer.zero_grad()
        middle, gradient = learner.model(x), torch.empty_like(y)
        dist.send(middle.detach(), 1)
        dist.recv(gradient, 1)
        middle.backward(gradient)
        learner.optimizer.step()

    def second(x, y):
        middle = torch.empty_like(y)
        dist.recv(middle, 0)
        loss = learner.step(middle.requires_grad_(), y)
        dist.send(middle.grad, 0)
        return loss

    return learner.train(compile((first, second)[rank]))


@like_eager
def a_ring_computes_while_its_blocks_travel(compile):
    layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device).requires_grad_(False)

    def step(block):
        total = 0
        for _ in range(2):
            got, works = exchange(block)
            total += layer(block).sum().item()
            for work in works:
                work.wait()
            block = got
        return block, total

    return feed(compile(step), calls=20)


@like_eager
def one_rank_meets_a_new_shape_during_an_exchange(compile):
    def step(x, rows):
        got, works = exchange(x * 2)
        own = x.repeat(rows).sum()
        for work in reversed(works):
            work.wait()
        dist.all_reduce(own)
        return got + own

    run = compile(step)
    return feed(run, 1), feed(run, 1 + rank)


@like_eager
def replicas_also_send(compile):
    learner = Learner(device)
    learner.model = DistributedDataParallel(learner.model)
    torch.manual_seed(rank)

    def step(x, y):
        got, works = exchange(learner.step(x, y))
        return [work.wait() for work in works], got

    return learner.train(compile(step))


@like_eager(ends="replayed")
def collectives_are_waited_for_later(compile):
    def step(x):
        first, second = x + 1, x * 2
        works = [dist.all_reduce(each, async_op=True) for each in (first, second)]
        own = x.sin()
        for work in works:
            work.wait()
        return first + second + own

    return feed(compile(step))


# NCCL would deadlock in these without stepgraph too, or does not block the host.


@like_eager(ends="eager")
def a_receive_is_posted_long_before_its_message(compile):
    def step(x):
        early, late = torch.empty_like(x), torch.empty_like(x)
        last = dist.irecv(late, other, tag=1)
        works = dist.isend(x + 1, other), dist.irecv(early, other)
        for work in works:
            work.wait()
        dist.send(early * 2, other, tag=1)
        last.wait()
        return late

    return feed(compile(step))


@like_eager(ends="eager")
def a_received_tensor_is_read_between_two_waits(compile):
    def step(x):
        got, (send, receive) = exchange(x + 1)
        receive.wait()
        seen = got.tolist()
        send.wait()
        return seen

    return feed(compile(step))


@like_eager
def the_first_message_comes_late_and_crosses_a_collective(compile):
    def step(x, talks):
        total, got = x + 1, torch.zeros_like(x)
        if talks and rank == 1:
            dist.recv(got, 0)
        work = dist.all_reduce(total, async_op=True)
        if talks and rank == 0:
            dist.send(x * 2, 1)
        work.wait()
        return total + got

    run = compile(step)
    return feed(run, False), feed(run, True, calls=2), feed(run, False)


@like_eager(ends="eager")
def a_message_goes_between_the_waits_for_two_collectives(compile):
    def step(x):
        first, second, got = x + 1, x * 2, torch.zeros_like(x)
        works = [dist.all_reduce(first, async_op=True)]
        if rank == 1:
            works[0].wait()
            dist.recv(got, 0)
        works.append(dist.all_reduce(second, async_op=True))
        if rank == 0:
            works[0].wait()
            dist.send(x, 1)
        works[1].wait()
        return first + second + got

    return feed(compile(step))


@like_eager
def a_tensor_gets_other_data_while_it_travels(compile):
    def step(x):
        sent = x + 1
        got, works = exchange(sent)
        kept, sent.data = sent.detach(), x[:1] * 0
        for work in works:
            work.wait()
        return got, kept, works[1]._source_rank()

    return feed(compile(step))


@like_eager(ends="eager")
def two_groups_are_used_in_opposite_orders(compile):
    groups = dist.new_group(), dist.new_group()

    def step(x):
        totals = x + 1, x * 2
        works = [dist.all_reduce(totals[i], group=groups[i], async_op=True) for i in (rank, other)]
        return [work.wait() for work in works], totals

    return feed(compile(step))


@like_eager(ends="eager")
def a_work_outlives_its_call(compile):
    run = compile(lambda x: (total := x + 1, dist.all_reduce(total, async_op=True)))

    def round_the_step(x):
        if rank == 1:
            dist.recv(x, 0)
        total, work = run(x)
        if rank == 0:
            dist.send(x, 1)
        work.wait()
        return total

    return feed(round_the_step)


@like_eager(ends="eager")
def a_wait_has_a_limit(compile):
    def step(x, is_late):
        if is_late and rank == 1:
            dist.recv(x.clone(), 0)
        work = dist.all_reduce(x, async_op=True)
        if is_late and rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timedelta(milliseconds=10))
            dist.send(x.clone(), 1)
        work.wait(timedelta(seconds=60))
        return x

    run = compile(step)
    return feed(run, False, calls=6), feed(run, True, calls=1)


@like_eager
def a_future_has_gloos_value(compile):
    def step(x):
        work = dist.all_gather_into_tensor(x.new_empty(8), x, async_op=True)
        listed = dist.all_gather([x.clone(), x.clone()], x + 1, async_op=True)
        return work.get_future().wait(), listed.get_future().wait()

    return feed(compile(step))


a_pipeline_of_two_stages()
a_ring_computes_while_its_blocks_travel()
one_rank_meets_a_new_shape_during_an_exchange()
replicas_also_send()
collectives_are_waited_for_later()
if on_cpu:
    a_receive_is_posted_long_before_its_message()
    a_received_tensor_is_read_between_two_waits()
    the_first_message_comes_late_and_crosses_a_collective()
    a_message_goes_between_the_waits_for_two_collectives()
    a_tensor_gets_other_data_while_it_travels()
    two_groups_are_used_in_opposite_orders()
    a_work_outlives_its_call()
    a_wait_has_a_limit()
    a_future_has_gloos_value()
dist.destroy_process_group()
print("passed")
