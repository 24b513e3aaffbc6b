"""Matmuls that take one tensor in several roles, at sizes where passes join and stack them."""

import random

import pytest
import torch

import stepgraph
from following.harness import assert_same


def written(seed):
    """A sum of products of a few temporaries, some of them transposed."""
    chance = random.Random(seed)
    terms = [
        [(chance.randrange(3), chance.random() < 0.5) for _ in range(2)]
        for _ in range(chance.randint(2, 4))
    ]
    is_summed = chance.random() < 0.5

    def step(*given):
        made = [each.tanh() for each in given]
        products = [
            torch.mm(*(made[index].T if flipped else made[index] for index, flipped in term))
            for term in terms
        ]
        return sum(products) / 64 if is_summed else [(each / 64).sin() for each in products]

    return step


def stacked(*given):
    a, b, c, d, e = (each.tanh() for each in given)
    return [(left @ right.T).sin() for left, right in ((a, a), (b, c), (d, e))]


def compare(step, count, size, device, capfd):
    """The inputs are equal while it is compiled, so that only later calls tell them apart."""
    run = stepgraph.compile(step, strict=True)
    for call in range(6):
        given = [torch.randn(size, size, device=device) for _ in range(count)]
        if call < 4:
            given = [given[0].clone() for _ in given]
        assert_same(run(*given), step(*given))
    assert run.stats().replayed > 0 and "left out" not in capfd.readouterr().err


@pytest.mark.parametrize("seed", range(24))
def test_joined_matmuls_share_factors(seed, device, capfd):
    compare(written(seed), 3, 512, device, capfd)


def test_stacked_matmuls_share_factors(device, capfd):
    compare(stacked, 5, 64, device, capfd)
