"""Torch makes the same calls while a step is recorded as it does otherwise."""

import re

import pytest
import torch

import stepgraph


def test_an_operator_may_be_defined_in_the_midst_of_a_step(device):
    defined = []

    def step(x):
        if not defined:

            @torch.library.custom_op(f"late_{device}::triple", mutates_args=())
            def triple(x: torch.Tensor) -> torch.Tensor:
                return x * 3

            defined.append(triple)
        return getattr(torch.ops, f"late_{device}").triple(x) + 1

    x = torch.arange(4.0, device=device)
    executor = stepgraph.compile(step, (x,), warmups=2)
    assert re.search("late_.*::triple", executor.program())
    assert torch.equal(executor(x + 1), 3 * x + 4)


@pytest.mark.filterwarnings("ignore")
def test_fake_tensors_still_work_after_compiling():
    from torch._subclasses import FakeTensorMode

    stepgraph.compile(lambda x: x.sin() @ x, (torch.ones(2, 2),))
    with FakeTensorMode():
        assert (torch.ones(3, 5).sin() @ torch.ones(5, 7)).shape == (3, 7)
