"""One of the three ranks of test_a_failed_wait_names_the_rank_and_counts_whole_steps."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import stepgraph
from following.learner import Learner
from following.stock_group import join_stock_group

STEPS = 7
device = join_stock_group("cpu")
rank = dist.get_rank()


def fail_after_steps(step, members, late, first_timeout=None):
    """Returns the compiled step and its error. `step` takes a group for each list of members."""
    dist.barrier()
    groups = [dist.new_group(each, first_timeout) for each in members]
    run, error = stepgraph.compile(step), None
    for _ in range(STEPS):
        run(*groups)
    dist.barrier()
    for group, each in zip(groups, members, strict=True):
        if rank in each:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
    if rank != late:
        with pytest.raises((RuntimeError, stepgraph.CollectiveError)) as caught:
            run(*groups)
        error = str(caught.value)
    dist.barrier()
    return run, error


def reduce_in_pairs(last, first):
    total = torch.ones(3)
    if rank > 0:
        dist.all_reduce(total, group=last)
    if rank < 2:
        dist.all_reduce(total[:2], group=first)
    return total


def send_from_the_last(group):
    got = torch.zeros(4)
    if rank == 2:
        for peer in (0, 1):
            dist.send(got + 1, peer, group)
    else:
        dist.recv(got, 2, group)
    return got


def wait_and_learn(group):
    dist.barrier(group)
    return learner.step(*batch)


_, error = fail_after_steps(reduce_in_pairs, [[1, 2], [0, 1]], late=2)
assert rank != 0 or "Rank 1 never arrived (in allreduce of 3 Float)" in error, error
assert rank != 1 or "Rank 2 never arrived (no answer" in error, error

# Gloo's messages keep the timeout that their group was made with.
_, error = fail_after_steps(send_from_the_last, [[0, 1, 2]], 2, timedelta(seconds=8))
assert rank == 2 or ("receive of 4 Float from 2" in error and "Rank 2 never" in error), error

learner = Learner(device)
batch = learner.batch()
run, _ = fail_after_steps(wait_and_learn, [[0, 1, 2]], late=2)
assert run.whole_steps() == STEPS
dist.destroy_process_group()
print("passed")
