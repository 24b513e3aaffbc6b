import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import stepgraph
from runs import ROOT, WITHOUT_NOISE, checkpoints, latest, load, metrics, run, step_file

KINDS = {
    "plain": [],
    "guarded and accumulated": [
        "precision=fp16",
        "optimizer.loss_scale.growth_every=7",
        "train.accumulate=3",
    ],
    "sgd, streamed": ["optimizer={type: sgd, momentum: 0.9, dampening: 0.1}", "data.keep_on=host"],
    "rmsprop": [
        "optimizer={type: rmsprop, centered: true, groups: [{max_dims: 1, momentum: 0.9}]}"
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, device, kind):
    train = ["train", step_file(tmp_path), *(f"--set={change}" for change in KINDS[kind])]
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    expected = run(*train, "--out", whole, device=device)
    run(*train, "--out", halves, "--steps=50", device=device)
    resumed = run(*train, "--out", halves, "--resume", device=device)
    assert (resumed["resumed_from"], resumed["steps"]) == (50, 100)
    assert resumed["loss"] == expected["loss"]
    for name in ("model.safetensors", "state.safetensors", "checkpoint.json"):
        assert latest(halves, name) == latest(whole, name), name
    curves = [
        [(line["step"], line.get("loss")) for line in metrics(out)] for out in (whole, halves)
    ]
    assert curves[0] == curves[1]


def test_a_run_resumes_on_other_ranks_sharded_or_not(tmp_path, device):
    train = ["train", step_file(tmp_path), "--set", WITHOUT_NOISE, "--set=train.validate_every=0"]
    two = ["--ranks=2", "--set=data.batch=8"]
    moved = [*train, "--out", tmp_path / "moved", "--resume"]
    run(*train, "--out", tmp_path / "one", "--steps=20", device=device)
    run(*moved, "--steps=5", device=device)
    said = run(*moved, "--steps=10", *two, "--set=collectives.shard=optimizer", device=device)[
        "said"
    ]
    assert "from 1 rank on" in said
    run(*moved, "--steps=20", *two, device=device)
    for name in ("model.safetensors", "state.safetensors"):
        one, other = (
            load_file(tmp_path / out / "checkpoints/latest" / name) for out in ("one", "moved")
        )
        for key in (key for key in one if not key.startswith("random")):
            torch.testing.assert_close(other[key], one[key], rtol=1e-3, atol=1e-5, msg=key)


def test_the_last_ones_and_the_best_are_kept(tmp_path):
    out = tmp_path / "out"
    answer = run(
        "train", step_file(tmp_path), "--out", out, "--set=checkpoints={every: 10, keep: 2}"
    )
    best = f"step-{answer['best_validation_step']:08}"
    assert checkpoints(out) == [best, "step-00000090", "step-00000100"]
    assert (out / "checkpoints/best").readlink().name == best
    assert answer["checkpoint"] == str(out / "checkpoints/step-00000100")


def test_a_new_run_never_overwrites_an_old_one(tmp_path):
    train = ["train", step_file(tmp_path), "--steps=3", "--out", tmp_path]
    run(*train)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "--resume" in run(*train, code=2)["error"]
    restarted = os.environ | {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "1"}
    run(*train, code=2, env=restarted, before=["timeout", "100"])  # by another launcher
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert run(*train, "--resume")["steps"] == 3


def test_only_a_restart_by_the_same_agent_resumes_without_the_flag(tmp_path):
    def under(run_id, restarts="0"):
        return os.environ | {"TORCHELASTIC_RUN_ID": run_id, "TORCHELASTIC_RESTART_COUNT": restarts}

    train = ["train", step_file(tmp_path), "--steps=3", "--out"]
    failing = ["--set=optimizer.lr=1e36", "--set=checkpoints=0"]
    run(*train, tmp_path / "out", *failing, env=under("a"), code=1)
    run(*train, tmp_path / "out", env=under("b"), code=2)
    assert run(*train, tmp_path / "out", env=under("a"))["steps"] == 3
    run(*train, tmp_path / "out", env=under("a"), code=2)  # a second launch by one program
    assert run(*train, tmp_path / "out", env=under("a", "1"))["resumed_from"] == 3
    twice = ["sh", "-c", '"$@" > /dev/null; "$@"; exit $?', "script"]
    answer = run(*train, tmp_path / "other", *failing, env=under("a"), before=twice, code=2)
    assert "--resume" in answer["error"]


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def change_step(folder):
    manifest = folder / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"step": 1', '"step": 7'))


DAMAGE = {
    "a bit of a weight": lambda folder: flip(folder / "model.safetensors", -9),
    "cut short": lambda folder: os.truncate(folder / "state.safetensors", 4000),
    "missing": lambda folder: (folder / "model.safetensors").unlink(),
    "a number in the manifest": change_step,
    "an empty manifest": lambda folder: os.truncate(folder / "checkpoint.json", 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(tmp_path, damage):
    executor = load(step_file(tmp_path))
    executor()
    executor.save(tmp_path / "saved")
    executor()
    before = {name: tensor.clone() for name, tensor in executor.state_dict().items()}
    DAMAGE[damage](tmp_path / "saved")
    with pytest.raises(stepgraph.InputError, match=r"saved/(model|state|checkpoint)\."):
        executor.load(tmp_path / "saved")
    assert executor.steps == 2
    torch.testing.assert_close(executor.state_dict(), before, rtol=0, atol=0)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(tmp_path):
    out = tmp_path / "out"
    train = [
        "train",
        step_file(tmp_path),
        "--out",
        out,
        "--resume",
        "--set=checkpoints=10",
        "--steps=20",
    ]
    run(*train)
    whole = latest(out)
    flip(out / "checkpoints/latest/model.safetensors", -9)
    answer = run(*train)
    assert "step-00000020/model.safetensors: its checksum" in answer["said"]
    assert (answer["resumed_from"], latest(out)) == (10, whole)
    assert checkpoints(out) == ["step-00000010", "step-00000020", "step-00000020.damaged"]
    assert [line["step"] for line in metrics(out)] == [1, 10, 20, 20]
    for name in checkpoints(out):
        (out / "checkpoints" / name / "state.safetensors").unlink()
    assert "Each checkpoint" in run(*train, code=2)["error"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.0.linear=40", r'"0.weight".*\[48, 8\].*\[40, 8\]'),
        ("model.0.linear.bias=false", '"0.bias".*the model does not'),
        ("model.6.linear.name=head", '"head.weight".*the file does not'),
        ("optimizer.amsgrad=true", "optimizer.0.weight.max_exp_avg_sq"),
        ("optimizer.type=adam", '"AdamW".*"Adam"'),
    ],
)
def test_a_checkpoint_that_does_not_fit_names_the_tensor(tmp_path, change, named):
    file = step_file(tmp_path)
    load(file).save(tmp_path / "saved")
    with pytest.raises(stepgraph.InputError, match=named):
        load(file, change).load(tmp_path / "saved")


def test_an_executor_goes_back_to_a_checkpoint(tmp_path, device):
    executor = load(step_file(tmp_path), "precision=bf16", device=device)
    executor()
    executor.save(tmp_path / "saved")
    losses = [executor().item() for _ in range(12)]
    executor.load(tmp_path / "saved")
    assert [executor().item() for _ in range(12)] == losses
    with pytest.raises(stepgraph.InputError, match="exists"):
        executor.save(tmp_path / "saved")


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    executor = load(step_file(tmp_path))
    executor.state_dict()["3.bias"][0] = torch.nan
    with pytest.raises(stepgraph.Error, match=r"3\.bias is not finite"):
        executor.save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["step.yaml"]


def test_format_version_1_still_loads():
    folder = ROOT / "tests/fixtures/checkpoint-1"
    executor = load(folder / "step.yaml")
    executor.load(folder)
    unbroken = load(folder / "step.yaml")
    expected = [unbroken().item() for _ in range(10)]
    assert executor.steps == 5
    assert [executor().item() for _ in range(5)] == pytest.approx(expected[5:], rel=1e-2)


def digits():
    folder = Path(os.environ.get("STEPGRAPH_DATA", ROOT / "data"))
    if not (folder / "digits.csv").exists():
        pytest.skip("needs digits.csv: run `make data`")
    return folder / "digits.csv"


def test_pytorch_loads_the_digits_checkpoint_and_predicts_the_same(tmp_path, device):
    file, rows = ROOT / "configs/digits.yaml", np.genfromtxt(digits(), delimiter=",", names=True)
    run("train", file, "--out", tmp_path, device=device)
    answer = run("predict", file, "--checkpoint", tmp_path, "--data", digits(), device=device)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU())
    model.add_module("hidden", nn.Linear(128, 128))
    model.append(nn.ReLU()).append(nn.Linear(128, 10))
    model.load_state_dict(load_file(tmp_path / "checkpoints/latest/model.safetensors"))
    pixels = np.stack([rows[name] for name in rows.dtype.names if name != "label"], 1)
    expected = model(torch.tensor(pixels).float() / 16).softmax(1).max(1)
    assert answer["predictions"] == expected.indices.tolist()
    assert answer["probabilities"] == pytest.approx(expected.values.tolist(), abs=1e-5)
    assert np.mean(answer["predictions"] == rows["label"]) > 0.95


TIED = """
data: {random: {x: {shape: [4], classes: 9}, y: {shape: [4], classes: 9}}, target: y, batch: 2}
model: [embedding: 6, linear: 6, linear: {tie: "0", bias: false}]
loss: cross_entropy
weights: start.safetensors
"""


def test_a_step_file_starts_from_pytorchs_weights(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Linear(6, 9, bias=False))
    model[2].weight = model[0].weight
    file, start = step_file(tmp_path, TIED), tmp_path / "start.safetensors"
    save_model(model, start)
    torch.testing.assert_close(load(file).state_dict(), model.state_dict(), rtol=0, atol=0)

    save_file({"module.1.bias": torch.ones(6).bfloat16()}, start)
    assert "0.weight" in run("validate", file, code=2)["error"]
    assert load(file, "weights.strict=false").state_dict()["1.bias"].tolist() == [1] * 6
    torch.save(model.state_dict(), start)
    with pytest.raises(stepgraph.InputError, match=r"torch\.save.*save_file"):
        load(file)


def test_resuming_leaves_another_tools_folder_alone(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/best").write_text("theirs")
    answer = run("train", step_file(tmp_path), "--out", tmp_path, "--resume", code=2)
    assert "no run to resume" in answer["error"]


def test_a_copied_run_resumes_without_the_weights_that_it_started_from(tmp_path):
    file, copy = step_file(tmp_path), tmp_path / "copy"
    load(file).save(tmp_path / "start")
    train = [
        "train",
        file,
        f"--set=weights={tmp_path}/start",
        "--resume",
        "--set=checkpoints.keep=1",
    ]
    run(*train, "--steps=2", "--out", tmp_path / "out")
    shutil.copytree(tmp_path / "out", copy)  # which turns the links into folders
    shutil.rmtree(tmp_path / "start")
    said = run(
        *train, "--steps=4", "--out", copy, "--set=model.1=relu", "--set=data.shuffle=false"
    )["said"]
    assert "data.shuffle, from true to false" in said
    assert "the layers' checksum" in said
    assert (copy / "checkpoints/latest").readlink().name == "step-00000004"
    assert (copy / "checkpoints/latest.copy/model.safetensors").is_file()


def test_a_best_checkpoint_that_is_gone_gives_way(tmp_path):
    train = ["train", step_file(tmp_path), "--resume", "--out", tmp_path]
    best = run(*train)["best_validation_step"]
    shutil.rmtree(tmp_path / f"checkpoints/step-{best:08}")
    assert run(*train, "--steps=101")["best_validation_step"] == 101
    assert (tmp_path / "checkpoints/best").readlink().name == "step-00000101"


@pytest.mark.parametrize(("change", "end"), [("values", 3), ("share", 3), ("values", 2)])
def test_the_best_gives_way_when_other_rows_are_held_out(tmp_path, change, end):
    text = """
    data: {file: rows.csv, target: y, batch: 2, validation: 0.2, split: tail}
    model: [linear: 1]
    loss: mse
    optimizer: {type: sgd, lr: 0}
    checkpoints: {keep: 1}
    """
    train = ["train", step_file(tmp_path, text), "--resume", "--out", tmp_path / "out"]
    (tmp_path / "rows.csv").write_text("x,y\n" + "1,20\n" * 8 + "1,2\n" * 2)
    run(*train, "--steps=1")
    (tmp_path / "rows.csv").write_text("x,y\n" + "1,30\n" * 8 + "1,2\n" * 2)
    assert run(*train, "--steps=2")["best_validation_step"] == 1
    if change == "values":
        (tmp_path / "rows.csv").write_text("x,y\n" + "1,30\n" * 10)
    else:
        train.append("--set=data.validation=0.5")
    answer = run(*train, f"--steps={end}")
    assert answer["best_validation_step"] == end
    assert "other held-out rows" in answer["said"]
    assert (tmp_path / "out/checkpoints/best").readlink().name == f"step-{end:08}"
    answer = run(*train, "--steps=4")
    assert answer["best_validation_step"] == end
    assert "other held-out rows" not in answer["said"]
    former = "step-00000001.former-best"
    assert checkpoints(tmp_path / "out") == [former, f"step-{end:08}", "step-00000004"]
    executor = load(train[1])
    executor.load(tmp_path / "out/checkpoints" / former)
    assert executor.steps == 1


def test_ranks_validate_the_model_that_is_saved(tmp_path, device):
    train = ["train", step_file(tmp_path), "--steps=8", "--out", tmp_path, "--resume"]
    two, one = (run(*train, f"--ranks={ranks}", device=device) for ranks in (2, 1))
    assert two["validation_loss"] == pytest.approx(one["validation_loss"], rel=1e-5)
