"""Timing, hooks, step files, ranks, Ctrl-C, samples and the README."""

import os
import queue
import re
import signal
import threading
import time

import pytest
import torch

import stepgraph
from stepgraph import _torch_version
from training import ROOT, on_ranks, run_python


def test_a_replay_is_timed_and_calls_its_hook(device):
    executor = stepgraph.compile(torch.exp, (torch.zeros(4, device=device),))
    with pytest.raises(stepgraph.Error, match="timing was off"):
        executor.replay().duration()
    executor.enable_timing()
    replay = executor.replay()
    reports = queue.Queue()
    replay.on_complete(reports.put)
    report = reports.get(timeout=10)
    replay.wait()
    assert replay.done()
    assert (report.operation, report.sequence, report.error) == ("replay", 2, None)
    assert 0 < report.duration == replay.duration() < 1
    assert replay.output.tolist() == [1] * 4
    assert executor.dot().startswith("digraph")


def test_a_step_file_trains(device, tmp_path):
    file = tmp_path / "step.yaml"
    file.write_text(
        "data: {random: {x: [4], y: [1]}, rows: 20, target: y, batch: 16, validation: 0.2}\n"
        "model: [linear: 32, tanh, linear: 1]\nloss: squared_error\noptimizer: {type: adam}\n"
    )
    executor = stepgraph.Executor.from_yaml(file, device=device, overrides=["optimizer.lr=0.03"])
    losses = [executor().item() for _ in range(100)]
    assert losses[-1] < losses[0] / 10
    assert executor.evaluate().rows == 4
    assert executor.state_dict()["0.weight"].shape == (32, 4)
    assert {each.what for each in executor.verify(1)} >= {"outputs", "updates"}
    with pytest.raises(stepgraph.InputError, match="lr"):
        stepgraph.Executor.from_yaml(file, overrides=["optimizer.lr=-1"])


def test_waiting_lets_other_threads_run_and_ends_at_ctrl_c(gpu):
    x = torch.ones(8192, 8192, device=gpu)
    executor = stepgraph.compile(lambda x: (x @ x).sum(), (x,))
    for _ in range(60):
        last = executor.replay()
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        executor.synchronize()
    assert not last.done()
    assert executor.whole_steps() == 60


def test_sharded_parameters_give_a_whole_state_dict(device, tmp_path):
    (file := tmp_path / "step.yaml").write_text("""
data: {random: {x: [40], y: [3]}, target: y, batch: 8}
model: [linear: 50, batch_norm, tanh, linear: 30, tanh, linear: 3]
loss: squared_error
optimizer: {type: sgd, lr: 0.1, momentum: 0.9, clip: 0.5}
collectives: {bucket_mb: 0.01}
""")
    assert on_ranks(2, ROOT / "tests/python/two_ranks_shards.py", device, file).count("passed") == 2


def test_two_ranks(device):
    start = time.monotonic()
    assert on_ranks(2, ROOT / "tests/python/two_ranks.py", device).count("passed") == 2
    assert (
        time.monotonic() - start < 200
    )  # well under the script's timeout, which Ctrl-C cuts short


def test_all_buffers_start_as_the_first_ranks(device):
    assert on_ranks(2, ROOT / "tests/python/two_ranks_buffers.py", device).count("passed") == 2


def test_another_torch_is_refused():
    with pytest.raises(
        ImportError, match=re.escape(f"{torch.__version__}, and this is torch 2.9.0")
    ):
        _torch_version.require_built_version("2.9.0")


def test_the_all_reduce_sample():
    assert "rank 1 has 8" in on_ranks(2, ROOT / "samples/all_reduce.py")


@pytest.mark.parametrize(
    "sample",
    [
        "actor_critic.py",
        "fine_tune.py --tiny",
        "with_accelerate.py",
        "with_lightning.py",
        "with_trainer.py",
    ],
)
def test_a_sample_learns_and_runs_as_graphs(sample, tmp_path):
    name, *flags = sample.split()
    run = run_python(ROOT / "samples" / name, *flags, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    losses = [float(each) for each in re.findall(r"loss (\S+)", run.stdout)]
    assert losses[-1] < 0.6 * losses[0]
    counts = re.search(r"(\d+) eager, (\d+) followed and (\d+) replayed", run.stdout)
    eager, followed, replayed = map(int, counts.groups())
    assert followed + replayed > 8 * eager


def test_the_readmes_python():
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet, names)
    assert names["loss"].item() < 0.1


def test_the_readmes_cpp_is_that_of_the_sample():
    (snippet,) = re.findall(r"```cpp\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    sample = (ROOT / "samples/training_loop.cpp").read_text()
    assert all(line in sample for line in snippet.splitlines())


def test_the_readmes_step_file(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "step.yaml").write_text(text)
    (tmp_path / "digits.csv").write_text(
        "a,label\n" + "".join(f"{i % 10},{i % 10}\n" for i in range(80))
    )
    executor = stepgraph.Executor.from_yaml(tmp_path / "step.yaml")
    assert executor().item() > [executor() for _ in range(50)][-1].item()
