"""An exception leaves behind what eager leaves, and the step goes on working."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from following.harness import like_eager
from following.learner import Learner


@pytest.mark.parametrize("kind", [InterruptedError, KeyboardInterrupt])
@pytest.mark.parametrize("point", ["start", "forward", "backward", "update"])
@like_eager
def test_one_call_raises_part_of_the_way_through(compile, device, point, kind):
    learner, failing = Learner(device, nn.BatchNorm1d(8), nn.Dropout(0.2)), set()

    def passed(name):
        if name in failing:
            raise kind(name)

    @compile
    def run(x, y):
        passed("start")
        learner.optimizer.zero_grad()
        loss = learner.error(x, y)
        passed("forward")
        loss.backward()
        passed("backward")
        learner.optimizer.step()
        passed("update")
        return loss.detach()

    before = learner.feed(run)
    failing.add(point)
    with pytest.raises(kind, match=point):
        run(*learner.batch())
    failing.clear()
    left = [None if each is None else each.clone() for each in learner.gradients()]
    return before, left, learner.feed(run), learner.state()


@like_eager
def test_a_hook_raises_during_backward(compile, device):
    learner, failing = Learner(device), []

    def check(gradient):
        if failing:
            raise failing.pop()

    learner.model[0].bias.register_hook(check)
    run = compile(learner.step)
    before = learner.feed(run)
    failing.append(FloatingPointError("bad gradient"))
    with pytest.raises(FloatingPointError, match="bad gradient"):
        run(*learner.batch())
    return before, learner.feed(run), learner.state()


@like_eager
def test_a_batch_of_the_wrong_width_gives_eagers_message(compile, device):
    learner = Learner(device)
    run = compile(learner.step)
    before, (x, y) = learner.feed(run), learner.batch()
    with pytest.raises(RuntimeError) as caught:
        run(x[:, :4], y)
    return before, str(caught.value), learner.feed(run), learner.state()


@like_eager
def test_the_caller_catches_an_index_out_of_range(compile):
    """On the CPU only: on a GPU it is an assertion that ends the process's use of the device."""
    learner, table, progress = Learner("cpu"), torch.randn(10, 5), torch.zeros(2)

    @compile
    def run(rows, y):
        progress[0] += 1
        loss = learner.step(table[rows], y)
        progress[1] += 1
        return loss

    def look_up(last, _, y):
        return run(torch.tensor([0, 3, 3, 5, 8, last]), y)

    before = learner.feed(partial(look_up, 9))
    with pytest.raises(IndexError, match="out of bounds"):
        look_up(10, *learner.batch())
    return before, learner.feed(partial(look_up, 1)), progress, learner.state()


LOOK_UPS = {
    "embedding": lambda table, rows: torch.nn.functional.embedding(rows + 1, table),
    "written in place": lambda table, rows: table.index_select(0, rows.clone().add_(1)),
    "made of floats": lambda table, rows: table[(rows.float() * 1.25).long()],
    "from the end": lambda table, rows: table[-2 - rows],
}


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize("look_up", LOOK_UPS)
@like_eager
def test_an_index_that_the_step_computes_stops_its_host_code(compile, look_up, is_busy):
    learner, table, log = Learner("cpu", optimizer=torch.optim.Adam), torch.randn(10, 5), []
    find = LOOK_UPS[look_up]

    @compile
    def run(rows, y):
        loss = learner.step(find(table, rows), y)
        if is_busy:
            log.append(len(log))
        return loss

    def call(last, _, y):
        return run(torch.tensor([0, 3, 3, 5, 7, last]), y)

    before = learner.feed(partial(call, 2), 16)
    with pytest.raises(IndexError):
        call(9, *learner.batch())
    return before, learner.feed(partial(call, 1)), log, learner.optimizer.state_dict()


@like_eager
def test_what_the_step_stored_before_a_bad_index_has_its_values(compile):
    table, stored, seen = torch.randn(4, 5), {}, []

    @compile
    def run(x, rows):
        stored["hidden"] = x.tanh() + 1
        return stored["hidden"] * table[rows]

    for call in range(30):
        with pytest.raises(IndexError) if call % 2 == 0 else nullcontext():
            run(torch.randn(2, 5), torch.tensor([1, 4 - call % 2]))
        seen.append(stored["hidden"])
    return seen


@like_eager(ends="eager")
def test_the_step_catches_a_failed_factorisation(compile, device):
    @compile
    def run(matrix):
        try:
            return torch.linalg.cholesky(2 * matrix) + 1
        except torch.linalg.LinAlgError:
            return matrix.abs()

    eye = torch.eye(3, device=device)
    return [run(eye * (-1 if call in (9, 12) else call + 1)) for call in range(18)]


@like_eager
def test_the_step_catches_its_own_exception_on_every_call(compile, device):
    learner = Learner(device)

    def step(x, y):
        try:
            x = x.sin().view(7, -1)
        except RuntimeError:
            x = x.cos()
        return learner.step(x, y)

    return learner.train(compile(step))


@like_eager(ends="eager")
def test_the_steps_iterator_runs_out(compile, device):
    learner, losses = Learner(device), []
    batches = iter(learner.batches(12))
    run = compile(lambda: learner.step(*next(batches)))
    with pytest.raises(StopIteration):
        for _ in range(13):
            losses.append(run())
    batches = iter(learner.batches())
    return losses, run(), learner.state()
