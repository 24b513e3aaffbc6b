"""Tables as people save them: words, gaps and labels by name."""

import csv
import io
import json
import math

import pytest
import torch
from safetensors.torch import load_file

import stepgraph
from runs import ROOT, finish, latest, load, run, start, step_file

TREES = [
    ["north", "21.5", "NA", "yes", "oak"],
    ["south", "", "88", "no", "ash"],
    ["east, upper", "18.25", "140", "", "oak"],
]
HEADER = ["site", "height", "girth", "healthy", "kind"]
STEP = """
data: {file: rows.csv, target: kind, batch: 8, validation: 0.2, standardize: true}
model: [linear: 2]
loss: cross_entropy
optimizer: {type: adam, lr: 0.1}
train: {epochs: 10}
"""


def write(path, rows, header=HEADER, delimiter=",", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return path


def train(folder, *changes, out="out", flags=(), **options):
    sets = [f"--set={change}" for change in changes]
    return run("train", step_file(folder, STEP), "--out", folder / out, *sets, *flags, **options)


def predict(folder, data, *flags, out="out", **options):
    arguments = [folder / "step.yaml", "--checkpoint", folder / out, "--data", data]
    return run("predict", *arguments, *flags, **options)


def manifest(folder, out="out"):
    return json.loads(latest(folder / out, "checkpoint.json"))


@pytest.mark.parametrize(
    ("delimiter", "encoding"),
    [(",", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16"), ("|", "utf-32")],
)
def test_words_and_gaps_train_and_predict_by_name(tmp_path, delimiter, encoding):
    rows = write(tmp_path / "rows.csv", TREES * 10, delimiter=delimiter, encoding=encoding)
    answer = train(tmp_path)
    assert (answer["validation_accuracy"], answer["steps"]) == (1, 30)
    assert '10 in "height"; 10 in "girth"; 10 in "healthy"' in answer["said"]
    assert predict(tmp_path, rows)["predictions"] == ["oak", "ash", "oak"] * 10


def test_the_inputs_come_from_the_training_rows_alone(tmp_path):
    rows = [[1, "b", 0], [2, "a", 0], [6, "b", 0], ["", "?", 0], [1000, "c", 0], ["NaN", "a", 0]]
    data = write(tmp_path / "rows.csv", rows, ["x", "word", "kind"])
    changes = ["data.split=tail", "data.validation=0.33", "model=[identity]"]
    changes += ["loss=null", "optimizer=null", "train.epochs=1"]
    assert '1 in "word", as "c"' in train(tmp_path, *changes)["said"]
    inputs = predict(tmp_path, data, *(f"--set={each}" for each in changes))["outputs"]
    x = [(value - 3) / math.sqrt(14 / 3) for value in (1, 2, 6, 2, 1000, 2)]
    rest = [[0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]]
    expected = [[first, *others] for first, others in zip(x, rest, strict=True)]
    torch.testing.assert_close(torch.tensor(inputs), torch.tensor(expected))


@pytest.mark.parametrize(
    ("labels", "loss", "outputs", "expected"),
    [
        ([1, 3, 2], "cross_entropy", 3, ["1", "3", "2"]),
        ([1, 3, 2], "cross_entropy", 4, [1, 3, 2]),
        ([1, -1, 1], "cross_entropy", 2, ["1", "-1", "1"]),
        ([1, -1, 1], "binary_cross_entropy", 1, ["1", "-1", "1"]),
        (["yes", "no", "yes"], "binary_cross_entropy", 1, ["yes", "no", "yes"]),
        (["TRUE", "FALSE", "TRUE"], "cross_entropy", 2, ["true", "false", "true"]),
        (['a, "b"', "c", "d"], "cross_entropy", 5, ['a, "b"', "c", "d"]),
    ],
)
def test_labels_of_any_kind(tmp_path, labels, loss, outputs, expected):
    rows = [[*tree[:-1], label] for tree, label in zip(TREES, labels, strict=True)]
    write(tmp_path / "rows.csv", rows * 10)
    changes = [f"loss={loss}", f"model=[linear: {outputs}]"]
    train(tmp_path, *changes)
    arguments = ["--checkpoint", tmp_path / "out", "--data", write(tmp_path / "new.csv", rows)]
    sets = [f"--set={each}" for each in changes]
    printed, _ = finish(start("predict", tmp_path / "step.yaml", *arguments, *sets))
    assert [row["prediction"] for row in csv.DictReader(io.StringIO(printed))] == list(
        map(str, expected)
    )


def test_one_hot_labels_and_rows_without_one(tmp_path):
    rows = [[1, 1, 0], [5, 0, 1]] * 10 + [[3, "", ""]]
    data = write(tmp_path / "rows.csv", rows, ["x", "oak", "ash"])
    assert "left out: 1." in train(tmp_path, "data.target=[oak, ash]")["said"]
    assert predict(tmp_path, data)["predictions"][:2] == ["oak", "ash"]
    write(data, [*rows, [3, 1, 1]], ["x", "oak", "ash"])
    assert "rows.csv:23" in train(tmp_path, "data.target=[oak, ash]", out="other", code=2)["error"]


def test_columns_that_cannot_be_inputs_are_named(tmp_path):
    def error(*changes):
        sets = [f"--set={change}" for change in changes]
        return run("validate", step_file(tmp_path, STEP), *sets, code=2)["error"]

    rows = [
        [f"tree {i}", i % 3 or ("3+" if i == 9 else 0), ["oak", "ash"][i % 2]] for i in range(30)
    ]
    write(tmp_path / "rows.csv", rows, ["name", "age", "kind"])
    assert 'column "name"' in error() and "data.ignore" in error()
    assert 'rows.csv:11: column "age": "3+" is not a number' in error("data.ignore=name")
    fine = ["data.ignore=name", "data.categories=age", "data.validation=0"]
    assert "2 classes (ash, oak)" in error(*fine, "model=[linear: 1]")
    assert (
        run("validate", tmp_path / "step.yaml", *(f"--set={each}" for each in fine))["parameters"]
        == 10
    )


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    write(tmp_path / "rows.csv", TREES * 10)
    train(tmp_path, "loss={type: cross_entropy, class_weights: balanced}", out="whole")
    for flags in (["--steps=7"], ["--resume"]):
        train(tmp_path, "loss={type: cross_entropy, class_weights: balanced}", flags=flags)
    assert latest(tmp_path / "out") == latest(tmp_path / "whole")


@pytest.mark.parametrize("how", ["resume", "weights"])
def test_a_later_run_keeps_what_was_learned(tmp_path, how):
    write(tmp_path / "rows.csv", TREES * 10)
    train(tmp_path)
    first = manifest(tmp_path)["data"]
    grown = [["west", "900", "1", "yes", "oak"]] * 5 + [TREES[0], TREES[2]] * 10
    out = "out" if how == "resume" else "next"
    flags = ["--resume", "--steps=40"] if how == "resume" else [f"--set=weights={tmp_path / 'out'}"]
    write(tmp_path / "rows.csv", [row[::-1] for row in [*grown, TREES[1]]], HEADER[::-1])
    assert '5 in "site", as "west"' in train(tmp_path, out=out, flags=flags)["said"]
    later = manifest(tmp_path, out)["data"]
    assert (later["inputs"], later["target"]) == (first["inputs"], first["target"])
    write(tmp_path / "rows.csv", [*TREES * 9, ["north", "1", "1", "no", "elm"]])
    error = train(
        tmp_path, "model=[linear: 3]", out=out if how == "resume" else "third", flags=flags, code=2
    )
    assert 'rows.csv:29: column "kind": the model has no class "elm"' in error["error"]


def test_loading_other_categories_changes_nothing(tmp_path):
    write(tmp_path / "rows.csv", TREES * 10)
    load(step_file(tmp_path, STEP)).save(tmp_path / "saved")
    write(tmp_path / "rows.csv", [*TREES, ["west", "1", "1", "no", "ash"]] * 10)
    executor = load(tmp_path / "step.yaml")
    with pytest.raises(stepgraph.InputError):
        executor.load(tmp_path / "saved")
    assert executor().isfinite()


def test_a_validation_file_is_matched_by_name_and_stops_a_run(tmp_path):
    write(tmp_path / "rows.csv", TREES * 8)
    swapped = [[{"oak": "ash", "ash": "oak"}[row[-1]], *row[:-1]] for row in TREES]
    write(tmp_path / "held.csv", swapped, ["Kind", *HEADER[:-1]], delimiter=";")
    changes = [
        "data.validation=0",
        f"data.validation_file={tmp_path / 'held.csv'}",
        "train.patience=2",
    ]
    answer = train(tmp_path, *changes)
    assert (answer["best_validation_step"], answer["steps"], answer["stopped_early"]) == (
        3,
        9,
        True,
    )
    assert answer["validation_accuracy"] == 0 and manifest(tmp_path)["step"] == 9
    again = train(tmp_path, *changes, flags=["--resume"])
    assert (again["best_validation_step"], again["steps"], again["stopped_early"]) == (3, 9, True)
    assert train(tmp_path, *changes, "train.patience=3", flags=["--resume"])["steps"] == 12


@pytest.mark.parametrize(("given", "weights"), [("balanced", [1.5, 0.75]), ("[5, 0.5]", [5, 0.5])])
def test_class_weights_multiply_each_rows_loss(tmp_path, device, given, weights):
    write(tmp_path / "rows.csv", [[1, "oak"], [2, "ash"], [3, "oak"]], ["x", "kind"])
    loss = f"loss={{type: cross_entropy, class_weights: {given}}}"
    changes = [loss, "data.validation=0", "data.standardize=false"]
    executor = load(step_file(tmp_path, STEP), *changes, device=device)
    state = {name: tensor.cpu().clone() for name, tensor in executor.state_dict().items()}
    scores = torch.tensor([[1.0], [2], [3]]) @ state["0.weight"].T + state["0.bias"]
    each = torch.nn.functional.cross_entropy(
        scores, torch.tensor([1, 0, 1]), torch.tensor(weights), reduction="none"
    )
    assert executor().item() == pytest.approx(each.mean().item(), rel=1e-5)


def test_ranks_end_where_one_does(tmp_path):
    write(tmp_path / "rows.csv", TREES * 10)
    changes = [
        "loss={type: cross_entropy, class_weights: balanced}",
        "optimizer={type: sgd, lr: 0.1, schedule: cosine}",
    ]
    train(tmp_path, *changes)
    assert train(tmp_path, *changes, "data.batch=4", out="two", flags=["--ranks=2"])["steps"] == 30
    one, two = (
        load_file(tmp_path / out / "checkpoints/latest/model.safetensors") for out in ("out", "two")
    )
    torch.testing.assert_close(two, one)


def test_a_table_of_plain_numbers_stays_at_format_version_1(tmp_path):
    write(tmp_path / "rows.csv", [[1, 0], [2, 1]] * 5, ["x", "kind"])
    train(tmp_path, "data.standardize=false")
    assert manifest(tmp_path)["version"] == 1
    gap = write(tmp_path / "new.csv", [[1, 0], ["NA", 0]], ["x", "kind"])
    assert 'new.csv:3: column "x": the cell is missing' in predict(tmp_path, gap, code=2)["error"]


def test_format_version_2_still_loads():
    folder = ROOT / "tests/fixtures/checkpoint-2"
    assert json.loads((folder / "checkpoint.json").read_text())["version"] == 2
    answer = predict(folder, folder / "rows.csv", out=".")
    assert answer["predictions"][:3] == ["oak", "ash", "oak"]
    executor = load(folder / "step.yaml")
    executor.load(folder)
    assert (executor.steps, executor.evaluate().accuracy) == (30, 1)


def test_a_label_that_equals_its_columns_name_is_no_header(tmp_path):
    rows = [["red", "2" if i == 40 else "none", ["ham", "spam"][i % 2]] for i in range(60)]
    write(tmp_path / "rows.csv", rows, ["colour", "links", "spam"])
    answer = run("validate", step_file(tmp_path, STEP), "--set=data.target=spam")
    assert answer["rows"] + answer["validation_rows"] == 60


@pytest.mark.parametrize("how", ["resume", "weights"])
def test_labels_that_have_shifted_are_refused(tmp_path, how):
    write(tmp_path / "rows.csv", [[1, 0], [2, 1]] * 5, ["x", "kind"])
    train(tmp_path)
    write(tmp_path / "rows.csv", [[1, 1], [2, 2]] * 5, ["x", "kind"])
    flag = "--resume" if how == "resume" else f"--set=weights={tmp_path / 'out'}"
    answer = train(tmp_path, flags=[flag], out="out" if how == "resume" else "next", code=2)
    assert "rows.csv:3" in answer["error"]


def test_amounts_slips_of_the_pen_and_empty_rows_are_named(tmp_path):
    write(tmp_path / "rows.csv", [[f"{i % 15}%", "oak"] for i in range(60)], ["x", "kind"])
    assert 'a sign or a unit, as "0%" is' in train(tmp_path, code=2)["error"]
    write(tmp_path / "rows.csv", [*TREES * 3, ["north", "1", "1", "no", "Oak"], *TREES])
    assert "rows.csv:11" in train(tmp_path, code=2)["error"]
    write(tmp_path / "rows.csv", TREES * 10)
    train(tmp_path)
    answer = predict(tmp_path, write(tmp_path / "new.csv", [TREES[0], [""] * 5, TREES[1]]))
    assert answer["rows"] == 2 and "no answer: 1." in answer["said"]


def test_a_renamed_column_keeps_the_checkpoints_encoding(tmp_path):
    write(tmp_path / "rows.csv", TREES * 10)
    train(tmp_path)
    rows = [["west", "900", "1", "yes", "oak"], *TREES[:2]] * 10
    write(tmp_path / "rows.csv", rows, ["site", "tall", *HEADER[2:]])
    train(tmp_path, f"weights={{file: {tmp_path / 'out'}, strict: false}}", out="next")
    first, later = (manifest(tmp_path, out)["data"]["inputs"][0] for out in ("out", "next"))
    assert later["encoding"] == first["encoding"]
