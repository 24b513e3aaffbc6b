"""A busy step's host code runs on each call, and that of a pure model inside it stops running."""

import contextlib
import functools
import inspect
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss, softplus

import stepgraph
from following.harness import assert_same, leave_plain, run_seeded
from following.learner import Learner, each_of, momentum_sgd

SETTLED = 30  # calls after which every part that can be skipped is
TOOL = 5


class Tower(nn.Module):
    """It has enough calls of operators to be worth skipping."""

    def __init__(self):
        super().__init__()
        self.gain = 0.5
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(0.1)

    def forward(self, x):
        for layer in self.layers:
            x = x + self.gain * layer(x).tanh()
        return self.dropout(self.norm(x)) + x


@contextlib.contextmanager
def counting_runs(function):
    """Counts from outside, since a counter in the function would keep it from being skipped."""
    monitoring, runs = sys.monitoring, []
    start = monitoring.events.PY_START
    monitoring.use_tool_id(TOOL, "tests")
    try:
        monitoring.register_callback(TOOL, start, lambda code, offset: runs.append(offset))
        monitoring.set_local_events(TOOL, function.__code__, start)
        yield runs
    finally:
        monitoring.set_local_events(TOOL, function.__code__, 0)
        monitoring.register_callback(TOOL, start, None)
        monitoring.free_tool_id(TOOL)


class Busy(Learner):
    """Its step counts, logs and schedules. Tests replace `objective` and `backward`."""

    def __init__(self, device, compile):
        self.device = device
        self.stem, self.tower = nn.Linear(5, 8).to(device), Tower().to(device)
        self.model = nn.ModuleList([self.stem, self.tower])
        self.optimizer = momentum_sgd(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.log, self.is_compiled = [], compile is not leave_plain
        self.run = compile(self.step)

    def objective(self, hidden, y):
        return mse_loss(self.tower(hidden)[:, :3], y)

    def backward(self, loss):
        loss.backward()

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.objective(self.stem(x), y)
        self.backward(loss)
        self.optimizer.step()
        self.scheduler.step()
        self.log.append(loss.item())

    def forwards_in(self, calls):
        with counting_runs(Tower.forward) as runs:
            self.feed(self.run, calls)
        return len(runs)

    def settle(self):
        self.feed(self.run, SETTLED)
        assert (self.forwards_in(3) == 0) == self.is_compiled

    def outcome(self):
        return self.log, self.scheduler.get_last_lr(), self.state()


def busy_like_eager(program=None, *, tolerance=2e-4):
    """Makes a test of a program, which gets a `Busy` whose tower is being skipped."""
    if program is None:
        return functools.partial(busy_like_eager, tolerance=tolerance)

    def test(device):
        assert_busy_like_eager(program, device, tolerance)

    return test


def assert_busy_like_eager(program, device, tolerance=2e-4):
    def whole(compile):
        busy = Busy(device, compile)
        busy.settle()
        return program(busy), busy.outcome()

    assert_same(run_seeded(whole, stepgraph.compile), run_seeded(whole, leave_plain), tolerance)


@busy_like_eager
def test_the_model_is_skipped_and_the_step_is_followed(busy):
    if busy.is_compiled:
        assert busy.run.stats().followed >= SETTLED - 10
        assert busy.run.stats().replayed == 0
    return [sorted(vars(each)) for each in (busy.tower, busy.optimizer)]


def test_without_skip_all_host_code_runs(device):
    busy = Busy(device, functools.partial(stepgraph.compile, skip=False))
    busy.feed(busy.run, SETTLED)
    assert busy.forwards_in(3) == 3


def test_the_model_is_skipped_on_each_of_many_shapes(device):
    def program(busy):
        for rows in [*range(7, 27)] * 18:
            busy.run(*busy.batch(rows))
        with counting_runs(Tower.forward) as runs:
            for rows in range(7, 27):
                busy.run(*busy.batch(rows))
        assert (not runs) == busy.is_compiled

    assert_busy_like_eager(program, device, 2e-3)


def test_a_model_that_looks_at_a_signature_is_skipped(device):
    class Chunked(Tower):
        """As the layers of BERT do."""

        def forward(self, x):
            return super().forward(x) * len(inspect.signature(self.norm.forward).parameters)

    def whole(compile):
        busy = Busy(device, compile)
        busy.tower.__class__ = Chunked
        busy.settle()
        return busy.outcome()

    assert_same(run_seeded(whole, stepgraph.compile), run_seeded(whole, leave_plain), 2e-4)


def evaluate(busy):
    busy.tower.eval()


def evaluate_one_layer(busy):
    busy.tower.dropout.eval()


def hook_the_model(busy):
    busy.tower.register_forward_hook(lambda module, inputs, output: 2 * output)


def log_a_layer(busy):
    busy.tower.layers[2].register_forward_hook(lambda *call: busy.log.append(call[2].detach()))


def hook_a_layers_backward(busy):
    busy.tower.layers[1].register_full_backward_hook(lambda module, given, _: (3 * given[0],))


def hook_a_weight(busy):
    busy.tower.layers[0].weight.register_hook(lambda gradient: -gradient)


def change_an_attribute(busy):
    busy.tower.gain = 0.25


def replace_a_layer(busy):
    busy.tower.layers[3] = nn.Identity()


def freeze_a_layer(busy):
    busy.tower.layers[1].requires_grad_(False)


def freeze_the_model(busy):
    busy.tower.requires_grad_(False)


def freeze_what_feeds_it(busy):
    busy.stem.requires_grad_(False)


def load_weights(busy):
    busy.tower.load_state_dict(Tower().state_dict())


def give_a_weight_new_memory(busy):
    weight = busy.tower.layers[0].weight
    weight.data = weight.data.flip(0)


@each_of(
    "change",
    evaluate,
    evaluate_one_layer,
    hook_the_model,
    log_a_layer,
    hook_a_layers_backward,
    hook_a_weight,
    change_an_attribute,
    replace_a_layer,
    freeze_a_layer,
    freeze_the_model,
    freeze_what_feeds_it,
    load_weights,
    give_a_weight_new_memory,
)
def test_the_model_changes_late(device, change):
    def program(busy):
        change(busy)
        busy.feed(busy.run, 12)

    assert_busy_like_eager(program, device)


@busy_like_eager
def test_skipping_resumes_after_an_evaluation(busy):
    busy.tower.eval()
    busy.feed(busy.run, 2)
    busy.tower.train()
    busy.settle()


def penalise_the_slope(tower, hidden, y):
    score = tower(hidden)[:, 0]
    (slope,) = torch.autograd.grad(score.sum(), hidden, create_graph=True)
    return softplus(-score).mean() + 0.1 * slope.square().sum(1).mean()


def call_it_side_by_side(tower, hidden, y):
    return mse_loss((tower(hidden) - tower(hidden.flip(0)))[:, :3], y)


def call_it_on_its_own_result(tower, hidden, y):
    return mse_loss(tower(tower(hidden).tanh())[:, :3], y)


def call_it_once_without_gradients(tower, hidden, y):
    with torch.no_grad():
        target = tower(hidden.flip(0))
    return mse_loss(tower(hidden), target)


def change_its_output_in_place(tower, hidden, y):
    return mse_loss(tower(hidden).mul_(0.5).tanh_()[:, :3], y)


def change_its_input_before(tower, hidden, y):
    return mse_loss(tower(hidden.mul_(0.5))[:, :3], y)


def hook_its_input_and_output(tower, hidden, y):
    hidden.register_hook(lambda gradient: 2 * gradient)
    output = tower(hidden)
    output.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    return mse_loss(output[:, :3], y)


def weigh_by_one_layers_gradient(tower, hidden, y):
    loss = mse_loss(tower(hidden)[:, :3], y)
    (gradient,) = torch.autograd.grad(loss, tower.layers[4].weight, retain_graph=True)
    return loss / (1 + gradient.norm())


@each_of(
    "objective",
    penalise_the_slope,
    call_it_side_by_side,
    call_it_on_its_own_result,
    call_it_once_without_gradients,
    change_its_output_in_place,
    change_its_input_before,
    hook_its_input_and_output,
    weigh_by_one_layers_gradient,
)
def test_the_step_starts_late_to_use_the_model_otherwise(device, objective):
    def program(busy):
        busy.objective = functools.partial(objective, busy.tower)
        busy.feed(busy.run, 14)
        del busy.objective
        busy.feed(busy.run, 3)

    assert_busy_like_eager(program, device)


@busy_like_eager
def test_backward_runs_twice_on_a_retained_graph(busy):
    def backward(loss):
        loss.backward(retain_graph=True)
        (loss / 2).backward()

    busy.backward = backward
    busy.feed(busy.run, 12)


@busy_like_eager
def test_a_second_backward_raises(busy):
    busy.backward = lambda loss: (loss.backward(), loss.backward())
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        busy.feed(busy.run, 1)
    del busy.backward
    busy.feed(busy.run, 3)


@busy_like_eager
def test_a_second_backward_from_the_models_own_result_raises(busy):
    def objective(hidden, y):
        output = busy.tower(hidden)
        for _ in range(2):
            torch.autograd.grad(output, hidden, torch.ones_like(output))

    busy.objective = objective
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        busy.feed(busy.run, 1)


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_backward_notices_a_write_to_what_the_model_saved(device, changed):
    def program(busy):
        def objective(hidden, y):
            loss = Busy.objective(busy, hidden, y)
            with torch.no_grad():
                (hidden if changed == "input" else busy.tower.layers[2].weight).mul_(0.5)
            return loss

        busy.objective = objective
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            busy.feed(busy.run, 1)
        del busy.objective
        busy.feed(busy.run, 3)

    assert_busy_like_eager(program, device)


@busy_like_eager
def test_backward_runs_outside_the_step_after_several_calls(busy):
    losses = []
    busy.backward = losses.append
    for _ in range(6):
        busy.feed(busy.run, 2)
        (losses.pop() + 2 * losses.pop()).backward()
        busy.optimizer.step()


@busy_like_eager
def test_a_shorter_batch_comes(busy):
    for rows in (4, 6, 4, 6):
        busy.run(*busy.batch(rows))


@busy_like_eager(tolerance=0.05)
def test_autocast_starts_late(busy):
    def objective(hidden, y):
        with torch.autocast(busy.device.type, torch.bfloat16):
            output = busy.tower(hidden.bfloat16())
        busy.log.append(output.dtype)
        return mse_loss(output[:, :3].float(), y)

    busy.objective = objective
    busy.feed(busy.run, 14)


def test_the_callers_autocast_reaches_a_skipped_model(device):
    tower, x, log = Tower().to(device).eval(), torch.randn(6, 8, device=device), []
    run = stepgraph.compile(lambda x: log.append(tower(x).detach()))
    for _ in range(SETTLED):
        run(x)
    with torch.autocast(device.type, torch.bfloat16):
        run(x)
        wanted = tower(x).detach()
    assert (log[-1] - wanted).norm() < (log[-1] - log[0]).norm() / 2
