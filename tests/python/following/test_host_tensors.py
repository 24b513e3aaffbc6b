"""Tensors on the host beside a GPU's: literals stop no skip, and draws are made again."""

import pytest
import torch
from torch import nn

from following.harness import like_eager
from following.learner import Learner


@like_eager(ends="replayed")
def test_literals_follow_what_they_are_made_of(compile, device):
    learner = Learner(device)
    learner.start = 1

    @compile
    def run(x, y):
        x = x.clone()
        x[:, 0] = learner.start
        x[x > 1] = 0.5
        places = (torch.arange(len(x)) + learner.start).float().log().to(device)
        x = x[torch.arange(len(x)).flip(0)] + places[:, None]
        return learner.step(x / torch.tensor(learner.start + 1.0).sqrt(), y)

    return learner.train(run, lambda: setattr(learner, "start", 3)), learner.feed(run)


@pytest.mark.parametrize("use", ["number", "upload", "read", "changed", "drawn", "drawn upload"])
@like_eager
def test_other_tensors_on_the_host_are_no_literals(compile, device, use):
    learner, scale = Learner(device), torch.ones(())
    factor = {
        "number": lambda: scale,
        "upload": lambda: (scale + 1).to(device),
        "read": lambda: 2 if scale * 1 > 1.7 else 1,
        "changed": lambda: torch.tensor(1.0).mul_(scale),
        "drawn": lambda: torch.rand([]) + 1,
        "drawn upload": lambda: torch.rand(1).to(device),
    }[use]
    run = compile(lambda x, y: learner.step(x * factor(), y))
    return [(run(*learner.batch()), float(scale.add_(0.05))) for _ in range(20)]


class DropsLayers(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.chance = chance
        self.layers = nn.ModuleList(
            nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))) for _ in range(2)
        )

    def forward(self, x):
        for layer in self.layers:
            if not torch.rand([]) < self.chance:
                x = x + layer(x).tanh()
        return x


@like_eager(ends="replayed")
def test_a_draw_that_never_branches(compile, gpu):
    learner = Learner(gpu, DropsLayers(0))
    return learner.train(compile(learner.step))


@pytest.mark.parametrize("is_busy", [False, True])
@like_eager(ends="eager")
def test_layers_are_dropped_at_random(compile, device, is_busy):
    learner, log = Learner(device, DropsLayers(0.15)), []

    @compile
    def run(x, y):
        loss = learner.step(x, y)
        if is_busy:
            log.append(loss.item())
        return loss

    return [(run(*learner.batch()), torch.rand([])) for _ in range(60)], log
