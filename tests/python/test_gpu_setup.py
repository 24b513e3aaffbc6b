"""Drivers that do not start, through a stand-in for their library, and other allocators."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from runs import PROGRAM, step_file
from training import run_python

NO_DEVICE, MISMATCH = 100, 803
DRIVER = """
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return RESULT; }
"""


def with_driver(folder: Path, version: int, result: int) -> dict[str, str]:
    """An environment in which cuInit gives `result`."""
    build = ["c++", "-xc", "-shared", "-fPIC", f"-DVERSION={version}", f"-DRESULT={result}", "-"]
    subprocess.run([*build, "-o", folder / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    folders = [str(folder), *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
    return os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def train(
    folder: Path, variables: dict[str, str], *more: str
) -> "subprocess.CompletedProcess[str]":
    command = [PROGRAM, "train", step_file(folder), "--steps=1", "--out", folder / "out", *more]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)


def test_an_old_driver_is_an_error_with_both_versions(tmp_path):
    result = train(tmp_path, with_driver(tmp_path, 12040, 0))
    assert result.returncode == 1
    assert f"CUDA 12.4, and stepgraph uses CUDA {torch.version.cuda}. Update the" in result.stderr


def test_the_cpu_can_still_be_chosen(tmp_path):
    variables = with_driver(tmp_path, 12040, 0)
    assert train(tmp_path, variables, "--device=cpu").returncode == 0


def test_a_driver_that_fails_to_start_is_an_error(tmp_path):
    result = train(tmp_path, with_driver(tmp_path, 13000, MISMATCH))
    assert result.returncode == 1
    assert "CUDA cannot start" in result.stderr


@pytest.mark.parametrize("version", [12040, 13000])
def test_a_driver_without_a_gpu_leaves_the_cpu(tmp_path, version):
    result = train(tmp_path, with_driver(tmp_path, version, NO_DEVICE))
    assert result.returncode == 0, result.stderr
    assert "There is no GPU" in result.stderr


def test_a_communicator_on_the_cpu_needs_no_driver(tmp_path):
    script = """
from stepgraph import Communicator
print(Communicator.from_environment(device="cpu").device)
Communicator.from_environment()"""
    result = run_python("-c", script, env=with_driver(tmp_path, 12040, 0))
    assert result.stdout == "cpu\n"
    assert "supports CUDA 12.4" in result.stderr


def test_the_async_allocator_is_named_and_leaves_the_cpu_alone(tmp_path):
    script = f"""
from stepgraph import Executor
for device in "cpu", "cuda":
    Executor.from_yaml("{step_file(tmp_path)}", device=device)
    print(device)"""
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    result = run_python("-c", script, env=variables)
    assert result.stdout == "cpu\n"
    assert "Take backend:cudaMallocAsync out of" in result.stderr
