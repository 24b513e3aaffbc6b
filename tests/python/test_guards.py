"""Accumulation, loss scaling and skipped updates."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import stepgraph
from runs import WITHOUT_NOISE, load, metrics, run, step_file

# The frozen bias holds the logit at 40, where the gradient for the weight is the input itself.
SLOPES = """
data: {file: [x.npy, y.npy], target: y, batch: 1, shuffle: false}
model: [linear: {out: 1, bias: false}, linear: {out: 1, frozen: true}]
loss: binary_cross_entropy
optimizer: {type: sgd, lr: 0.1}
weights: start.safetensors
train: {log_every: 1}
"""


def with_gradients(folder, *gradients):
    np.save(folder / "x.npy", np.array(gradients, "float32"))
    np.save(folder / "y.npy", np.zeros(len(gradients)))
    start = {
        "0.weight": torch.zeros(1, 1),
        "1.weight": torch.ones(1, 1),
        "1.bias": torch.full((1,), 40.0),
    }
    save_file(start, folder / "start.safetensors")
    return step_file(folder, SLOPES)


def test_four_micro_batches_make_one_update_of_their_mean(tmp_path, device):
    executor = load(with_gradients(tmp_path, 1, 2, 3, 4), "train.accumulate=4", device=device)
    for expected in (-0.25, -0.5):
        executor()
        assert executor.state_dict()["0.weight"].item() == pytest.approx(expected)
    assert executor.steps == executor.whole_steps() == 2


def test_accumulating_equals_a_larger_batch_through_short_ones(tmp_path, device):
    file = step_file(tmp_path)
    whole = load(file, WITHOUT_NOISE, "data.batch=48", device=device)
    parts = load(file, WITHOUT_NOISE, "train.accumulate=3", device=device)
    for _ in range(7):
        torch.testing.assert_close(parts(), whole())
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=1e-4, atol=1e-5)


def test_memory_and_graphs_do_not_grow_with_the_micro_batches(tmp_path, device):
    file = step_file(tmp_path)
    few, many = (
        load(file, "data.rows=8000", f"train.accumulate={count}", device=device)
        for count in (2, 400)
    )
    assert few.captures == many.captures == 2
    assert few.explain() == many.explain()


def test_ranks_that_accumulate_match_one_rank(tmp_path, device):
    train = [
        "train",
        step_file(tmp_path),
        "--steps=7",
        "--set",
        WITHOUT_NOISE,
        "--set=optimizer.skip=true",
    ]
    one = run(*train, "--set=data.batch=48", device=device)
    two = run(*train, "--ranks=2", "--set=data.batch=8", "--set=train.accumulate=3", device=device)
    assert two["validation_loss"] == pytest.approx(one["validation_loss"], rel=1e-4)


def test_an_overflow_in_fp16_changes_nothing_and_halves_the_scale(tmp_path, device):
    file = with_gradients(tmp_path, 1, 2, 1000, 3, 4)  # 1,024 times 1,000 is no fp16
    changes = [
        "precision=fp16",
        "optimizer={type: adam, lr: 0.01, loss_scale: 1024}",
        "checkpoints={every: 1, keep: 5}",
    ]
    answer = run(
        "train",
        file,
        "--steps=5",
        "--out",
        tmp_path,
        *(f"--set={c}" for c in changes),
        device=device,
    )
    assert (answer["skipped_updates"], answer["loss_scale"]) == (1, 512)
    assert "step 3/5  1 update skipped" in answer["said"]
    assert [line["loss_scale"] for line in metrics(tmp_path)] == [1024, 1024, 512, 512, 512]
    assert [line["gradient_norm"] for line in metrics(tmp_path)] == [1, 2, None, 3, 4]

    def learnt(step):
        folder = tmp_path / f"checkpoints/step-{step:08}"
        tensors = load_file(folder / "model.safetensors") | load_file(folder / "state.safetensors")
        return {name: tensor.item() for name, tensor in tensors.items() if "0.weight" in name}

    assert len(learnt(3)) == 4
    assert learnt(2) == learnt(3)
    assert all(learnt(4)[name] != value for name, value in learnt(3).items())
    assert learnt(5)["optimizer.0.weight.step"] == 4


def test_the_scale_grows_and_the_limit_is_on_unscaled_gradients(tmp_path, device):
    file = with_gradients(tmp_path, 1, 8, 3, 1)
    optimizer = (
        "{type: sgd, lr: 0.1, clip: 2, skip: {above: 5}, loss_scale: {initial: 4, growth_every: 2}}"
    )
    executor = load(file, "precision=fp16", f"optimizer={optimizer}", device=device)
    for _ in range(4):
        executor()
    assert executor.state_dict()["0.weight"].item() == pytest.approx(-0.1 * (1 + 2 + 1))
    assert executor.skipped_updates() == 1
    executor.save(tmp_path / "saved")
    assert load_file(tmp_path / "saved/state.safetensors")["guard.loss_scale"] == 16


def test_one_ranks_bad_gradient_is_skipped_by_all(tmp_path, device):
    file = with_gradients(tmp_path, 1, 3, 1, -1e30, 2, 4)
    run(
        "train",
        file,
        "--steps=3",
        "--ranks=2",
        "--set=optimizer.skip=true",
        "--set=optimizer.skip.above=100",
        "--out",
        tmp_path,
        device=device,
    )
    folder = tmp_path / "checkpoints/latest"
    assert load_file(folder / "model.safetensors")["0.weight"].item() == pytest.approx(-0.5)
    assert json.loads((folder / "checkpoint.json").read_text())["ranks"] == 2


def test_a_run_that_keeps_skipping_stops(tmp_path):
    answer = run(
        "train",
        with_gradients(tmp_path, 7),
        "--set=optimizer.skip={above: 5, patience: 20}",
        code=1,
    )
    assert "20 updates up to step 20 were all skipped" in answer["error"]
    assert "norm is 7" in answer["error"]


@pytest.mark.parametrize(
    "changes",
    [["precision=fp16", "optimizer.loss_scale=1e9"], ["train.accumulate=3", "optimizer.skip=true"]],
)
def test_verify_covers_them(tmp_path, device, changes):
    assert run("verify", step_file(tmp_path), *(f"--set={c}" for c in changes), device=device)[
        "passed"
    ]


@pytest.mark.parametrize("compiled", [True, False])
def test_a_guard_in_your_own_step_skips_as_if_the_step_had_not_been(device, compiled):
    weight, stock_weight = (torch.ones(1, device=device, requires_grad=True) for _ in range(2))
    optimizer, stock = (torch.optim.Adam([each], 0.1) for each in (weight, stock_weight))
    guard = stepgraph.GradientGuard(optimizer, skip_above=5, clip=3, loss_scale=1024)

    def step(x):
        optimizer.zero_grad()
        guard.scaled((weight * x).sum()).backward()
        return guard.update()

    if compiled:
        step = stepgraph.compile(step, torch.ones(1, device=device), optimizers=[optimizer])
    start = guard.state_dict()
    for gradient in (1.0, torch.inf, -2.0, 9.0, 4.0):
        report = step(torch.tensor([gradient], device=device))
        if gradient < 5:
            stock_weight.grad = torch.tensor([min(gradient, 3.0)], device=device)
            stock.step()
    torch.testing.assert_close(weight, stock_weight)
    assert optimizer.state[weight]["step"] == 3
    assert [each.item() for each in report] == [4, 512, 2, 0]
    guard.load_state_dict(start)
    assert step(torch.ones(1, device=device)).loss_scale == 1024


def test_an_overflow_leaves_batch_norms_statistics_finite(tmp_path, device):
    file = with_gradients(tmp_path, 1, 2, 3, 1e6)
    model = "model=[linear: {out: 4, init: {weight: ones}}, batch_norm, linear: 1]"
    executor = load(file, model, "weights=null", "precision=fp16", "data.batch=2", device=device)
    executor()
    before = executor.state_dict()["1.running_var"].clone()
    assert not executor().isfinite()
    assert torch.equal(executor.state_dict()["1.running_var"], before)
