"""Host code that changes nothing, and reads nothing that changes, is skipped."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from following.harness import like_eager
from following.learner import Learner

replayed = partial(like_eager, ends="replayed")
calls_so_far = 0


@replayed
def test_clipping_and_adamw(compile, device):
    learner = Learner(device, optimizer=partial(torch.optim.AdamW, lr=0.01, weight_decay=0.05))

    def step(x, y):
        learner.optimizer.zero_grad()
        loss = learner.error(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(learner.model.parameters(), 0.4)
        learner.optimizer.step()
        return loss

    return learner.train(compile(step)), learner.optimizer.state_dict()


@replayed
def test_batch_norm_and_dropout(compile, device):
    learner = Learner(device, nn.BatchNorm1d(8), nn.Dropout(0.3))
    return learner.train(compile(learner.step))


@replayed(tolerance=3e-2)
def test_autocast_inside(compile, device):
    learner = Learner(device)

    def step(x, y):
        with torch.autocast(device.type, torch.bfloat16):
            prediction = learner.model(x)
        return learner.descend(mse_loss(prediction.float(), y))

    return learner.train(compile(step))


@replayed
def test_a_scheduler_outside_moves_the_rate_and_a_beta(compile, device):
    learner = Learner(device, optimizer=torch.optim.Adam)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(learner.optimizer, 0.02, total_steps=24)
    run = compile(learner.step)
    return learner.train(lambda x, y: (run(x, y), scheduler.step(), scheduler.get_last_lr()))


@replayed
def test_the_caller_changes_an_attribute_that_the_step_ignores(compile, device):
    learner = Learner(device)
    run, learner.model.age = compile(learner.step), 0

    def count_and_call(x, y):
        learner.model.age += 1
        return run(x, y)

    return learner.train(count_and_call)


@replayed
def test_the_caller_changes_a_global_that_the_step_ignores(compile, device):
    learner = Learner(device)
    run = compile(lambda x, y: learner.descend(mse_loss(learner.model(x), y)))

    def count_and_call(x, y):
        global calls_so_far
        calls_so_far += 1
        return run(x, y)

    return learner.train(count_and_call)


@replayed
def test_a_transformer_layer(compile, device):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True)
    learner = Learner(device, layer)
    run = compile(learner.step)
    return learner.train(lambda x, y: run(x.unflatten(0, (2, 3)), y.unflatten(0, (2, 3))))


class Wave(torch.autograd.Function):
    @staticmethod
    def forward(context, x, frequency):
        context.frequency = frequency
        context.save_for_backward(x)
        return torch.sin(frequency * x)

    @staticmethod
    def backward(context, gradient):
        angle = context.frequency * context.saved_tensors[0]
        return gradient * context.frequency * angle.cos(), None


@replayed
def test_an_autograd_function(compile, device):
    learner = Learner(device)
    run = compile(lambda x, y: learner.descend(mse_loss(Wave.apply(learner.model(x), 1.5), y)))
    return learner.train(run)


@replayed
def test_skipping_resumes_after_a_change(compile, device):
    learner = Learner(device, nn.Dropout(0.3))
    run = compile(learner.step)
    return learner.train(run, learner.model.eval), learner.feed(run)


class Settings:
    def __init__(self, **fields):
        vars(self).update(fields)


@replayed
def test_a_copy_of_settings_that_the_caller_changes(compile, device):
    learner = Learner(device)
    settings = Settings(inner=Settings(scales=[1.0]), other=2.0)

    def step(x, y):
        own = copy.deepcopy(settings)
        own.other += len(vars(own))
        return learner.descend(mse_loss(learner.model(x), y) * own.inner.scales[-1] / own.other)

    run = compile(step)
    changes = (lambda: settings.inner.scales.append(0.5), lambda: setattr(settings, "unread", 1))
    return [(learner.train(run, change), learner.feed(run)) for change in changes], settings.other


@replayed
def test_an_import_and_a_weak_reference(compile, device):
    learner = Learner(device)

    def step(x, y):
        from torch.nn import functional

        prediction = learner.model(x)
        return learner.descend(functional.l1_loss(weakref.ref(prediction)(), y))

    return learner.train(compile(step))


@like_eager
def test_an_object_that_the_step_knows_weakly_ends(compile, device):
    learner, members = Learner(device), [Settings(), Settings()]
    known = weakref.WeakSet(members)
    return learner.train(compile(learner.scaled_step(lambda: len(known))), members.pop), len(known)


@like_eager
def test_a_weak_reference_calls_back(compile, device):
    learner, ended = Learner(device), []

    def step(x, y):
        reference = weakref.ref(Settings(), ended.append)
        return learner.step(x, y), reference() is None

    return learner.train(compile(step)), len(ended)


@pytest.fixture
def endless_garbage():
    """The collector runs all the time, and each time finds something with a finalizer."""
    thresholds, goes_on = gc.get_threshold(), True

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            if goes_on:
                Garbage()

    Garbage()
    gc.collect()
    gc.set_threshold(1)
    yield
    goes_on = False
    gc.set_threshold(*thresholds)
    gc.collect()


@replayed
def test_the_collector_ends_what_is_not_the_steps(compile, device, endless_garbage):
    learner = Learner(device)
    return learner.train(compile(learner.step)), gc.isenabled()


@pytest.mark.parametrize("is_on", [True, False])
@like_eager
def test_a_step_sees_and_switches_the_collector(compile, device, is_on):
    learner = Learner(device)
    switch, switch_back = (gc.disable, gc.enable) if is_on else (gc.enable, gc.disable)

    def step(x, y):
        loss, seen = learner.step(x, y), gc.isenabled()
        switch()
        return loss, seen

    run, results = compile(step), []
    try:
        for _ in range(10):
            switch_back()
            results.append((run(*learner.batch()), gc.isenabled()))
    finally:
        gc.enable()
    return results
