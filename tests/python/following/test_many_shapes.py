"""Shapes come in any number and any order, and need no preparation."""

import random

import torch
from torch import nn

import stepgraph
from following.harness import like_eager
from following.learner import STRETCH, Learner
from stepgraph.skip.proof import Skip


def on_rows(compile, device, sizes, **options):
    learner = Learner(device, **options)
    run = compile(learner.step)
    return [run(*learner.batch(rows)) for rows in sizes], learner.state()


@like_eager
def test_a_batch_of_one_row_is_not_broadcast(compile, device):
    return on_rows(compile, device, [4] * STRETCH + [1, 4, 1, 4] + [1] * STRETCH)


@like_eager(ends="eager", captures=3)
def test_three_lengths_in_random_order_and_then_a_fourth(compile, device):
    return on_rows(compile, device, [*random.sample([16, 32, 64], 24, counts=[8] * 3), 65])


@like_eager
def test_growing_shapes_leave_the_earlier_ones_right(compile, device):
    sizes = [4, 40, 400, 4000]
    return on_rows(compile, device, [rows for rows in sizes for _ in range(5)] + sizes[::-1] * 2)


@like_eager
def test_thirty_shapes_that_recur(compile, device):
    sizes = [rows for _ in range(5) for rows in random.sample(range(2, 32), 30)]
    return on_rows(compile, device, sizes)


@like_eager(ends="eager", captures=0)
def test_shapes_that_never_recur_are_not_captured(compile, device):
    learner = Learner(device)
    run = compile(lambda x, y: learner.model(x).detach() - y)
    return [run(*learner.batch(rows)) for rows in range(2, 60)]


@like_eager
def test_a_steady_shape_comes_after_hundreds_of_others(compile, device):
    run = compile(lambda x: x.sin().sum())
    return [run(torch.rand(size).to(device)) for size in [*range(2, 400)] + [1] * 4 * STRETCH]


@like_eager(ends="eager")
def test_a_selection_has_a_new_size_on_every_call(compile, device):
    learner = Learner(device)

    @compile
    def run(x, y, chosen):
        return learner.descend((learner.model(x) - y)[chosen].square().mean())

    masks = [(torch.randperm(40) < count).to(device) for count in range(5, 30)]
    return [run(*learner.batch(40), mask) for mask in masks], learner.state()


@like_eager
def test_the_number_of_dimensions_and_of_arguments_changes(compile, device):
    model = nn.Linear(4, 4).to(device)
    run = compile(lambda *parts: sum(model(part).detach().mean(0) for part in parts))
    calls = [[(4,)], [(1, 4)], [(4, 4)], [(4, 1, 4)], [(4, 4), (4, 4)]]
    return [run(*(torch.randn(shape).to(device) for shape in call)) for call in calls * 6]


def test_a_graph_beside_new_shapes_is_optimised_late(device):
    weight = torch.randn(4, 4, device=device)

    def step(x):
        total = x.sum(0)
        for _ in range(10):
            total = (total @ weight).tanh()
        return total

    run = stepgraph.compile(step)
    for rows in range(2, 40):
        torch.testing.assert_close(run(x := torch.randn(rows, 4, device=device)), step(x))
    assert "It is plain" in run.explain(0)
    for _ in range(4):
        run(x)
    assert "compared with eager" in run.explain()


def test_the_hosts_state_is_checked_once_among_many_shapes(device, monkeypatch):
    run = stepgraph.compile(lambda x: x.sin().sum())
    batches = [torch.randn(rows, device=device) for rows in range(2, 10)]
    for batch in batches * 16:
        run(batch)
    checks, holds, before = [], Skip.holds, run.stats().replayed
    monkeypatch.setattr(Skip, "holds", lambda *given: checks.append(1) or holds(*given))
    for batch in batches:
        run(batch)
    assert len(checks) == run.stats().replayed - before == len(batches)


def test_a_skipped_update_beside_new_shapes_stays_plain(device):
    learner = Learner(device, optimizer=torch.optim.AdamW)
    run = stepgraph.compile(learner.step)
    for rows in range(2, 40):
        run(*learner.batch(rows))
    assert "It is plain" in run.explain() and "One replay was compared" not in run.explain()
