"""One rank of test_shards_are_replayed_and_notice_changes."""

import copy
import functools
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, parallel

from following.harness import like_eager
from following.learner import Learner
from following.stock_group import join_stock_group

device = join_stock_group(sys.argv[1])
mesh = init_device_mesh(device.type, (dist.get_world_size(),))


def sharded(**options):
    learner = Learner(device, nn.Linear(8, 7), nn.Dropout(0.1), nn.Linear(7, 8))
    for part in (learner.model[0], learner.model[-1], learner.model):
        fully_shard(part, mesh=mesh, **options)
    learner.optimizer = torch.optim.AdamW(learner.model.parameters(), 0.01, eps=1e-3)
    learner.log = []
    torch.manual_seed(10 + dist.get_rank())
    return learner


def whole(tensors):
    return [None if each is None else each.full_tensor().detach() for each in tensors]


def evaluates(learner):
    with torch.no_grad():
        learner.model(learner.batch()[0])


def gathers_a_layer(learner):
    learner.model[0].unshard()


def keeps_weights_gathered(learner):
    learner.model.set_reshard_after_forward(False)


def loads_weights(learner):
    state = {name: 0.5 * each for name, each in copy.deepcopy(learner.model.state_dict()).items()}
    learner.model.load_state_dict(state)


def freezes_a_weight(learner):
    learner.model[-1].weight.requires_grad_(False)


def slows_down(learner):
    learner.optimizer.param_groups[0]["lr"] /= 10


def divides_otherwise(learner):
    learner.model[0].set_force_sum_reduction_for_comms(True)
    learner.model[0].set_gradient_divide_factor(16.0)


def hooks_the_reduction(learner):
    learner.model[0].set_all_reduce_hook(lambda summed: learner.log.append(summed.numel()))


def changes(compile, change):
    learner = sharded()
    run, gradients = compile(learner.step), []
    results = learner.feed(run)
    change(learner)
    for batch in learner.batches(12):
        results.append(run(*batch))
        gradients.append(whole(each.grad for each in learner.model.parameters()))
    return results, gradients, learner.log, whole(learner.model.parameters())


CHANGES = [evaluates, gathers_a_layer, keeps_weights_gathered, loads_weights]
CHANGES += [freezes_a_weight, slows_down, divides_otherwise]
for change in CHANGES if device.type == "cpu" else CHANGES[:2]:  # ranks take turns on a GPU
    like_eager(changes, ends="replayed")(change=change)
like_eager(changes)(change=hooks_the_reduction)


@like_eager(ends="replayed", tolerance=2e-2)
def the_step_accumulates_in_bfloat16_and_clips(compile):
    learner = sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    def step(x, y):
        for index, (inputs, targets) in enumerate(zip(x.chunk(2), y.chunk(2), strict=True)):
            learner.model.set_requires_gradient_sync(index == 1)
            (learner.model(inputs) - targets).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(learner.model.parameters(), 0.1)
        learner.optimizer.step()
        learner.optimizer.zero_grad()
        return norm.full_tensor()

    return learner.feed(compile(step), 12), whole(learner.model.parameters())


@like_eager(ends="replayed")
def the_step_returns_a_dtensor(compile):
    learner = sharded()

    def step(x, y):
        learner.step(x, y)
        return {"norm": nn.utils.clip_grad_norm_(learner.model.parameters(), 0.1)}

    norms = [each["norm"] for each in learner.feed(compile(step), 12)]
    return whole(norms), [str(each.placements) for each in norms]


def split():
    learner = Learner(device)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(learner.model, mesh, plan)
    learner.optimizer = torch.optim.SGD(learner.model.parameters(), 0.05, momentum=0.5)
    return learner


@like_eager(ends="replayed")
def layers_are_split(compile):
    learner = split()
    results = learner.feed(compile(learner.step), 12)
    return results, whole(each.grad for each in learner.model.parameters())


@like_eager(ends="replayed")
def adam_has_split_and_plain_weights(compile):
    learner = split()
    learner.model.insert(0, nn.LayerNorm(5).to(device))
    learner.optimizer = torch.optim.AdamW(learner.model.parameters(), 0.01, eps=1e-3, foreach=False)
    return learner.feed(compile(learner.step), 12), learner.model[0].state_dict()


@like_eager(ends="replayed")
def a_frozen_weights_gradient_is_cleared(compile):
    learner = split()
    run, frozen, left = compile(learner.step), learner.model[0].weight, []
    frozen.requires_grad_(False)
    for batch in learner.batches(12):
        frozen.grad = torch.ones_like(frozen)
        run(*batch)
        left.append(frozen.grad is None)
    return left


@like_eager
def old_gradients_are_kept_in_a_list(compile):
    learner = split()
    learner.error(*learner.batch()).backward()
    first = learner.gradients()

    def step(x, y):
        learner.error(x, y).backward()
        return first[0].to_local().sum()

    results = learner.train(compile(step), learner.optimizer.zero_grad)[0]
    return results, whole(learner.gradients())


@like_eager(ends="replayed")
def a_style_changes(compile):
    learner = split()
    style = parallel.PrepareModuleOutput(
        output_layouts=Replicate(), desired_output_layouts=Replicate()
    )
    parallel.parallelize_module(learner.model[2], mesh, style)
    change = functools.partial(setattr, style, "output_layouts", (Partial(),))
    return learner.train(compile(learner.step), change)[0]


the_step_accumulates_in_bfloat16_and_clips()
the_step_returns_a_dtensor()
layers_are_split()
adam_has_split_and_plain_weights()
if device.type == "cpu":
    a_frozen_weights_gradient_is_cleared()
    old_gradients_are_kept_in_a_list()
    a_style_changes()
dist.destroy_process_group()
print("passed")
