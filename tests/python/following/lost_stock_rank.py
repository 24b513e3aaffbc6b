"""One of the three ranks of test_a_lost_rank_of_a_stock_group_is_named."""

import copy
import os
import signal
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import stepgraph
from following.harness import assert_same
from following.learner import Learner
from following.stock_group import join_stock_group

RANKS, STEPS = 3, 9
rank, lost, port, listener = map(int, sys.argv[1:5])
hosting = {"is_master": True, "master_listen_fd": listener} if rank == 0 else {}
store = dist.TCPStore("127.0.0.1", port, RANKS, **hosting)
device = join_stock_group(sys.argv[6], store=store, rank=rank, world_size=RANKS)
group = dist.new_group()
learner = Learner(device, optimizer=torch.optim.Adam)
learner.model = DistributedDataParallel(learner.model, process_group=group)
run = stepgraph.compile(learner.step)
learner.feed(run, STEPS)
assert run.stats().replayed > 0
before = copy.deepcopy((learner.model.state_dict(), learner.optimizer.state_dict()))
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), group)
dist.barrier()
run.synchronize()
store.set(f"ready {rank}", "")
if rank == lost:
    store.wait([f"ready {each}" for each in range(RANKS)])
    os.kill(os.getpid(), signal.Signals[sys.argv[5]])

with pytest.raises(stepgraph.CollectiveError) as caught:
    run(*learner.batch())
    run.synchronize()
assert_same((learner.model.state_dict(), learner.optimizer.state_dict()), before, 0)
assert run.whole_steps() == STEPS
if device.type == "cuda":
    dist.destroy_process_group(group)
print(caught.value, "\npassed", flush=True)
sys.stdin.read()  # the others may still need the store
os._exit(0)  # closing a group waits for the lost rank
