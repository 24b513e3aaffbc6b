"""Trains with an installed package, through the module and through the command."""

import json
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import torch

import stepgraph

assert Path(stepgraph.__file__).is_relative_to(sys.prefix), stepgraph.__file__
assert requires("stepgraph") == [f"torch=={torch.__version__.partition('+')[0]}"]
file = Path("step.yaml")
file.write_text(
    "data: {random: {x: [4], y: [1]}, rows: 16, target: y, batch: 16}\n"
    "model: [linear: 32, tanh, linear: 1]\nloss: squared_error\noptimizer: {type: adam, lr: 0.03}\n"
)
executor = stepgraph.Executor.from_yaml(file)
assert [executor() for _ in range(200)][-1].item() < 0.05

command = [Path(sys.executable).with_name("stepgraph"), "train", file, "--steps=200", "--json"]
assert json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["loss"] < 0.05
