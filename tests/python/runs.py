"""Step files, and the command that runs them."""

import json
import subprocess
import time
from pathlib import Path

import stepgraph

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = str(ROOT / "build/stepgraph")

# 120 rows to train on, so that each pass ends in a short batch. The hidden layer can be sharded.
SMALL = """
data: {random: {x: [8], y: {classes: 3}}, target: y, batch: 16, rows: 150, validation: 0.2}
model: [linear: 48, tanh, dropout: 0.25, linear: 48, batch_norm, tanh, linear: 3]
loss: cross_entropy
optimizer: {type: adamw, lr: 1e-2, clip: 1, schedule: {type: cosine, warmup: 5}}
deterministic: true
train: {steps: 100, log_every: 10, validate_every: 25}
"""
WITHOUT_NOISE = "model=[linear: 48, tanh, linear: 48, tanh, linear: 3]"


def step_file(folder, text=SMALL, name="step.yaml"):
    (folder / name).write_text(text)
    return folder / name


def load(file, *overrides, device="cpu"):
    return stepgraph.Executor.from_yaml(file, device=device, overrides=overrides)


def start(*arguments, device="cpu", before=(), **options):
    command = [*before, PROGRAM, *map(str, arguments), f"--device={device}", "--share-gpu"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options)


def finish(process, code=0):
    """Returns its two outputs."""
    try:
        out, err = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out, err


def run(*arguments, code=0, **options):
    """Returns its JSON, with standard error as `said`."""
    out, err = finish(start(*arguments, "--json", **options), code)
    return json.loads(out) | {"said": err}


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").glob("step-*"))


def latest(out, name="model.safetensors"):
    return (out / "checkpoints/latest" / name).read_bytes()


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
