"""A truth value that a few calls compute from the inputs splits no graph, and stops no skip."""

import pytest
import torch
from torch import nn

import stepgraph
from following.harness import assert_same, leave_plain, like_eager, run_seeded
from following.learner import Learner


def masks(device, pattern):
    return [torch.arange(6, device=device) < (6 if mark == "." else 4) for mark in pattern]


SOMETIMES_PADDED = "x" * 8 + "." * 8 + "x.xx..x."


@like_eager(ends="replayed")
def test_each_branch_is_replayed(compile, device):
    learner = Learner(device, nn.Dropout(0.2))

    @compile
    def run(x, y, mask):
        errors = (learner.model(x) - y).square()
        if not mask.bool().all():
            errors = errors * mask[:, None]
        learner.optimizer.zero_grad()
        errors.mean().backward()
        learner.optimizer.step()
        return errors.detach()

    results = [run(*learner.batch(), mask) for mask in masks(device, SOMETIMES_PADDED)]
    return results, learner.state()


@like_eager(ends="replayed")
def test_a_check_of_the_inputs_raises_late(compile, device):
    learner = Learner(device)

    @compile
    def run(x, y):
        if x[2:].isnan().any():
            raise ValueError("a bad batch")
        return learner.step(x, y)

    learner.feed(run)
    x, y = learner.batch()
    x[5, 1] = torch.nan
    with pytest.raises(ValueError, match="a bad batch"):
        run(x, y)
    x[5, 1] = 0
    return run(x, y), learner.feed(run), learner.state()


@like_eager
def test_the_step_changes_what_it_branches_on(compile, device):
    before, after = torch.zeros(2, device=device), torch.zeros(2, device=device)

    @compile
    def run(x):
        x = x * 2 if (before > 11).all() else x + 1
        before.add_(1)
        after.add_(1)
        return x.sin() if (after > 14).any() else x.cos()

    return [run(torch.ones(3, device=device)) for _ in range(20)]


@like_eager
def test_two_arguments_become_one_tensor(compile, device):
    @compile
    def run(written, read):
        written.neg_()
        return read * 2 if (read > 0).all() else read * 3

    results = [run(*torch.ones(2, 3, device=device).clone()) for _ in range(10)]
    results += [run(torch.ones(3, device=device), torch.ones(3, device=device)) for _ in range(10)]
    same = torch.ones(3, device=device)
    return results, run(same, same), run(same[:], same[:])


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(6))

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x).tanh() + x
        return x if mask.all() else x * mask[:, None]


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_model_branches_inside_a_busy_step(device, made_inside):
    def train(compile):
        model, log = Masked().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        @compile
        def run(x, mask):
            optimizer.zero_grad()
            loss = model(x, ~~mask if made_inside else mask).square().mean()
            log.append(len(log))
            loss.backward()
            optimizer.step()
            log.append(loss.item())

        for mask in masks(device, "x" * 24 + SOMETIMES_PADDED * 2):
            run(torch.randn(6, 5, device=device), mask)
        return log, model.state_dict()

    assert_same(run_seeded(train, stepgraph.compile), run_seeded(train, leave_plain), 2e-4)


@pytest.mark.parametrize("padded_from", range(10, 15))
def test_a_branch_that_comes_while_a_model_is_proven_is_proven_too(device, padded_from):
    class Filling(Masked):
        fill, padded = 0.0, 0

        def forward(self, x, mask):
            if not mask.all():
                self.padded += 1
                x = x.masked_fill(~mask[:, None], self.fill)
            for layer in self.layers:
                x = layer(x).tanh() + x
            return x

    def train(compile):
        model, log = Filling().to(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.001)

        @compile
        def run(x, mask):
            loss = model(x, mask).square().mean()
            log.append(loss.item())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        for count, mask in enumerate(masks(device, "xx".ljust(padded_from, ".").ljust(30, "x"))):
            model.fill = 0.0 if count < 24 else 3.0
            run(torch.randn(6, 5, device=device), mask)
        return log, model.padded

    assert_same(run_seeded(train, stepgraph.compile), run_seeded(train, leave_plain))


@pytest.mark.parametrize("branches", [False, True])
@like_eager
def test_the_step_uses_adams_count_after_the_update(compile, device, branches):
    learner = Learner(device, optimizer=torch.optim.Adam)
    weight = next(learner.model.parameters())

    @compile
    def run(x, y):
        loss = learner.step(x, y)
        count = learner.optimizer.state[weight]["step"]
        if not branches:
            return count * 1
        return loss * 2 if count % 5 == 0 else loss

    return [run(*learner.batch()) for _ in range(24)]
