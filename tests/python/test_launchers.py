"""Ranks that srun, mpirun, torchrun or a person's own variables start."""

import os
import socket
import subprocess
import sys

import pytest

from runs import ROOT, WITHOUT_NOISE, finish, run, start, step_file
from training import run_python

DOOMED = ROOT / "tests/python/doomed_rank.py"
JOIN = "import stepgraph; group = stepgraph.Communicator.from_environment(device='cpu'"
TASK_VARIABLES = {
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "open_mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "by_hand": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
}


def master() -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}


def tasks(launcher: str, size: int, more: dict[str, str]) -> list[dict[str, str]]:
    """The environment of each."""
    rank, count, local = TASK_VARIABLES[launcher]
    own = [{rank: str(each), count: str(size), local: str(each)} for each in range(size)]
    return [os.environ | more | each for each in own]


def python(variables: dict[str, str], *arguments: object) -> "subprocess.Popen[str]":
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    return subprocess.Popen(command, env=variables, stdout=pipe, stderr=pipe, text=True)


@pytest.mark.parametrize("launcher", ["srun", "open_mpi"])
def test_tasks_train_one_model(tmp_path, launcher):
    train = ["train", step_file(tmp_path), "--steps=5", f"--set={WITHOUT_NOISE}"]
    first, second = tasks(launcher, 2, master())
    other = start(*train, "--out", tmp_path / "tasks", env=second)
    together = run(*train, "--out", tmp_path / "tasks", env=first)
    assert "TCPStore" not in finish(other)[1]
    assert together["ranks"] == 2
    # A single task is free to start ranks itself.
    (single,) = tasks(launcher, 1, {})
    launched = run(*train, "--out", tmp_path / "ranks", "--ranks=2", env=single)
    assert together["loss"] == launched["loss"]


def test_tasks_that_cannot_meet_are_refused(tmp_path):
    for variables in tasks("srun", 2, {}):
        train = start("train", step_file(tmp_path), "--out", tmp_path / "out", env=variables)
        assert "without MASTER_ADDR and MASTER_PORT" in finish(train, 2)[1]


@pytest.mark.parametrize("wait", ["exchange", "barrier"])
def test_a_killed_rank_is_named_without_a_launcher(wait):
    first, second = (python(each, DOOMED, wait) for each in tasks("by_hand", 2, master()))
    assert "Rank 1 has died" in finish(first, 1)[1]
    finish(second, -9)


def test_a_killed_rank_is_named_under_torchrun():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert "Rank 1 has died" in run_python(*launch, DOOMED, "exchange").stderr


def test_a_rank_that_is_killed_in_set_up_is_named():
    first, second, _never_starts = tasks("by_hand", 3, master())
    where = ("127.0.0.1", int(first["MASTER_PORT"]))
    dies_once_it_has_joined = f"""
import os, threading, torch.distributed
def die():
    torch.distributed.TCPStore(*{where}).wait(["stepgraph/0/1/1/1"])
    os.kill(os.getpid(), 9)
threading.Thread(target=die).start()
{JOIN})"""
    waiting, doomed = python(first, "-c", f"{JOIN})"), python(second, "-c", dies_once_it_has_joined)
    assert "Rank 1 has died" in finish(waiting, 1)[1]
    finish(doomed, -9)


def test_the_stores_host_waits_for_a_busy_rank_before_it_ends():
    script = f"""{JOIN})
import time, torch
x = torch.full((1,), 1.0 + group.rank)
if group.rank == 0:
    group.send(x, 1)
else:
    with group.busy("resuming"), group.busy("reading"):
        time.sleep(8)
    group.receive(x, 0)
group.close()
print(x.item())"""
    ranks = [python(each, "-c", script) for each in tasks("by_hand", 2, master())]
    assert [finish(rank)[0] for rank in ranks] == ["1.0\n"] * 2


def test_the_scaling_race_prints_a_row_for_each_contender():
    options = "--device=cpu", "--workload=mlp", "--steps=1", "--ranks", "2", "--contenders"
    run = run_python(ROOT / "benchmarks/scaling.py", *options, "fsdp2+stepgraph", "stepgraph")
    assert run.returncode == 0, run.stderr
    rows = [line.split() for line in run.stdout.splitlines()[2:]]
    assert [(row[0], row[2]) for row in rows] == [
        ("fsdp2+stepgraph", "1.00x"),
        ("stepgraph", "1.00x"),
    ]
