"""Small forms of the benchmarks' steps from the field, with and without a memory budget."""

import copy
import re

import pytest
import torch
from torch import nn

import stepgraph
from following.harness import like_eager
from following.learner import Learner
from training import ROOT, equal

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def bytes_of(plan, *rows):
    found = (re.search(rf"\n  {row} +([\d.]+) (\w+)", plan) for row in rows)
    return sum(float(each[1]) * UNITS[each[2]] for each in found)


def whole_plan(executor):
    return bytes_of(executor.explain(), "weights and state", "inputs", "temporaries", "workspaces")


@pytest.fixture
def field(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from field_models import field

    return field(small=True)


def gradient_step(model):
    def step(*batch):
        loss = model(*batch)
        weights = [each for each in model.parameters() if each.requires_grad]
        return loss.detach(), torch.cat(
            [each.flatten() for each in torch.autograd.grad(loss, weights)]
        )

    return step


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("name", ["llama", "vit", "convnext", "gnn", "lstm", "ppo", "pinn"])
def test_a_step_gives_eagers_gradients(field, device, name, budget, capfd, monkeypatch):
    if name == "gnn" and not hasattr(torch.jit, "script"):
        pytest.skip("PyG needs torch.jit.script")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = field[name].model().to(device)
    batch = [each.to(device) for each in field[name].batch()]
    plain = gradient_step(copy.deepcopy(model))
    run = stepgraph.compile(gradient_step(model), batch, memory_budget=budget)
    results = []
    for step in (run, plain):
        torch.manual_seed(1)
        results.append(step(*batch))
    (loss, gradients), (eagers_loss, eagers) = results
    assert run.stats().eager == 0, run.stats()
    assert (loss - eagers_loss).abs() <= 1e-5 * eagers_loss.abs()
    assert (gradients - eagers).norm() <= 1e-4 * eagers.norm()
    said = capfd.readouterr().err
    assert "left out" not in said
    assert ("`memory_budget` is 1 B" in said) == (budget is not None)


def test_a_transformer_fits_in_half_its_plan(device):
    def train(**options):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 4, 128, 0, "gelu", batch_first=True, norm_first=True)
        model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(8))).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x = torch.randn(16 if device.type == "cpu" else 2048, 64, 32, device=device)

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        run = stepgraph.compile(step, x, **options)
        run(x)
        return whole_plan(run), model.state_dict()

    needed, weights = train()
    fitted, same_weights = train(memory_budget=needed / 2)
    assert fitted <= needed / 2 * 1.005  # the plan gives three digits
    torch.testing.assert_close(same_weights, weights, rtol=1e-5, atol=1e-6)


def test_a_step_file_takes_a_budget(device, tmp_path):
    file = tmp_path / "step.yaml"
    file.write_text(
        "data: {random: {x: [64], y: {classes: 4}}, target: y, batch: 4096}\n"
        f"model: [{'linear: 64, layer_norm, gelu, ' * 8}linear: 4]\n"
        "loss: cross_entropy\noptimizer: {type: sgd}\ndeterministic: true\n"
    )
    free = stepgraph.Executor.from_yaml(file, device=device)
    tight = stepgraph.Executor.from_yaml(file, device=device, overrides=["memory_budget=1e7"])
    assert bytes_of(tight.explain(), "temporaries") < 1e7 < bytes_of(free.explain(), "temporaries")
    equal(tight(), free())


def test_a_budget_is_in_bytes():
    with pytest.raises(stepgraph.InputError, match="in bytes"):
        stepgraph.compile(abs, memory_budget=0.5)


OPTIMIZERS = {
    "Adagrad": {"weight_decay": 0.1},
    "Adadelta": {},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {"weight_decay": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5, "eps": 1e-3},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@like_eager
def test_an_optimizer_on_lists_equals_eager(compile, device, name):
    def optimizer(weights):
        return getattr(torch.optim, name)(weights, foreach=True, **OPTIMIZERS[name])

    learner = Learner(device, optimizer=optimizer)
    return learner.train(compile(learner.step))


def test_each_weight_has_one_loop_in_such_an_update(device):
    weights = [nn.Parameter(torch.randn(size, device=device)) for size in range(2, 302)]
    optimizer = torch.optim.RMSprop(weights, centered=True, momentum=0.5, foreach=True)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    program = stepgraph.compile(optimizer.step, (), disabled_passes=["batch"]).program()
    assert program.count("stepgraph::loops_") == len(weights)


@pytest.mark.parametrize("seed", range(4))
def test_muons_matmuls_are_batched_over_weights_of_one_shape(device, seed):
    torch.manual_seed(seed)
    shapes = [(16, 48), (48, 16), (24, 24)] * (3 + seed) + [(16, 32), (12, 20)]
    starts = [torch.randn(shapes[each], device=device) for each in torch.randperm(len(shapes))]

    def update(compile):
        weights = [nn.Parameter(torch.zeros_like(each)) for each in starts]
        optimizer = torch.optim.Muon(weights, 1, nesterov=seed % 2 == 0)
        for weight, gradient in zip(weights, starts, strict=True):
            weight.grad = gradient.clone()
        step = compile(optimizer.step)
        for _ in range(4):
            step()
        return step, weights

    run, ours = update(lambda step: stepgraph.compile(step, ()))
    _, eagers = update(lambda step: step)
    assert run.program().count("= aten::baddbmm") == 3 * 5 * 2
    for weight, eager in zip(ours, eagers, strict=True):
        assert (weight - eager).norm() <= 2**-4 * eager.norm()  # 15 matmuls, each rounded to bf16
