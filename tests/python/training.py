"""What the Python tests share."""

import ctypes
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn

import stepgraph

ROOT = Path(__file__).resolve().parents[2]
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def weight(value, device):
    return nn.Parameter(torch.tensor(value, device=device))


def random_state(device):
    return torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def on_ranks(count, script, *arguments):
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = run_python(*launch, script, *arguments, env=os.environ | {"STEPGRAPH_SHARE_GPU": "1"})
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def compile_rehearsed(step, example=(), **options):
    """Even the first call runs as graphs, also if the step takes no arguments."""
    return stepgraph.compile(step, example, **options)


class Trainer:
    """A small model with dropout and batch norm. Two of them start alike."""

    def __init__(self, device, make_optimizer=torch.optim.Adam):
        torch.manual_seed(1)
        self.model = nn.Sequential(
            nn.Linear(6, 16, bias=False),
            nn.BatchNorm1d(16),
            nn.Tanh(),
            nn.Dropout(0.3),
            nn.Linear(16, 2),
        ).to(device)
        self.optimizer = make_optimizer(self.model.parameters())
        self.x = torch.randn(8, 6, device=device)

    def step(self, x):
        loss = self.model(x).square().mean()
        if self.model.training:
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
        return loss

    def compile(self, compile=compile_rehearsed, **options):
        return compile(self.step, (self.x,), optimizers=[self.optimizer], **options)

    def state(self):
        moments = self.optimizer.state_dict()["state"]
        return {
            "model": {name: each.clone() for name, each in self.model.state_dict().items()},
            "moments": {i: {k: v.clone() for k, v in each.items()} for i, each in moments.items()},
        }


def descent(w, optimizer, loss=lambda w: w.sum()):
    def step():
        optimizer.zero_grad()
        loss(w).backward()
        optimizer.step()

    return step


def clear_first(tensor):
    """Writes past the dispatcher."""
    if tensor.is_cpu:
        ctypes.memset(tensor.data_ptr(), 0, 4)
        return
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    runtime = ctypes.CDLL("libcudart.so.13")
    assert (
        runtime.cudaMemsetAsync(ctypes.c_void_p(tensor.data_ptr()), 0, ctypes.c_size_t(4), stream)
        == 0
    )


def bypassing(x, launch=clear_first):
    y = x + 1
    launch(y)
    return y * 2
