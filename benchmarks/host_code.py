"""What a step's host code costs: replayed, busy, followed, on many shapes, and under a Trainer."""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import stepgraph
from field_models import FIELD
from timing import reserved_mib, seconds_per_step, time_step
from workloads import WORKLOADS, Workload

SETTLING_CALLS = 40


ALL = WORKLOADS | {"llama": FIELD["llama"]}


class Training:
    def __init__(self, workload: Workload) -> None:
        torch.manual_seed(0)
        self.workload = workload
        self.model = workload.model().cuda()
        self.weights = list(self.model.parameters())
        self.batch = [each.cuda() for each in workload.batch()]
        self.optimizer = (
            torch.optim.SGD(self.weights, 0.01, momentum=0.9)
            if workload.optimizer == "sgd"
            else torch.optim.AdamW(self.weights, 3e-4)
        )
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10**6)
        self.count = 0
        self.losses: list[float] = []

    def keeping(self, *batch: Tensor) -> Tensor:
        """It leaves its gradients in `.grad`."""
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.workload.bf16):
            loss: Tensor = self.model(*batch)
        torch.autograd.backward(loss)
        if self.workload.clip:
            nn.utils.clip_grad_norm_(self.weights, self.workload.clip)
        self.optimizer.step()
        return loss.detach()

    def clearing(self, *batch: Tensor) -> Tensor:
        loss = self.keeping(*batch)
        self.optimizer.zero_grad()
        return loss

    def chores(self, loss: Tensor) -> Tensor:
        self.scheduler.step()
        self.count += 1
        self.losses.append(loss.item())
        return loss

    def busy(self, *batch: Tensor) -> Tensor:
        loss = self.clearing(*batch)
        self.scheduler.step()
        self.count += 1
        self.losses.append(loss.item())
        return loss


def report(name: str, step: Callable[[], Tensor], executor: Any = None) -> None:
    start = time.perf_counter()
    seconds_per_step(step, SETTLING_CALLS)
    startup = time.perf_counter() - start
    figures = time_step(step)
    stats = executor.stats() if executor else None
    counts = (
        f"{stats.eager}/{stats.followed}/{stats.replayed}, {stats.captures} captures"
        if stats
        else ""
    )
    print(
        f"{name:22} {figures['us']:9.1f} µs, host {figures['host_us']:8.1f}, "
        f"{reserved_mib():6.0f} MiB, {startup:4.1f} s  {counts}",
        flush=True,
    )


def one_workload(name: str, ways: list[str]) -> None:
    for way in ways:
        gc.collect()
        training = Training(ALL[name])
        function = {"keeping": training.keeping, "busy": training.busy}.get(way, training.clearing)
        executor = None if way == "eager" else stepgraph.compile(function, skip=way != "followed")
        step = partial(executor or function, *training.batch)
        outside = lambda: training.chores(step())  # noqa: B023, E731, F821
        report(f"{name} {way}", outside if way == "chores-outside" else step, executor)
        del training, function, executor, step, outside


class Bert:
    """BERT-base, trained on padded batches of any length."""

    def __init__(self, compiled: bool, rows: int = 16) -> None:
        import transformers

        gc.collect()
        torch.manual_seed(0)
        model = transformers.BertForSequenceClassification(transformers.BertConfig()).cuda().train()
        optimizer = torch.optim.AdamW(model.parameters(), 2e-5)

        def step(ids: Tensor, mask: Tensor, labels: Tensor) -> Any:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        self.step: Any = stepgraph.compile(step) if compiled else step
        self.rows = rows

    def seconds_for(self, lengths: list[int]) -> float:
        start = time.perf_counter()
        for length in lengths:
            ends = torch.randint(1, length, (self.rows, 1), device="cuda")
            mask = torch.arange(length, device="cuda") < ends
            ids = torch.randint(30000, (self.rows, length), device="cuda")
            loss = self.step(ids, mask.long(), torch.randint(2, (self.rows,), device="cuda"))
        float(loss)
        return time.perf_counter() - start


def many_lengths(batches: int) -> None:
    lengths = random.Random(0).choices(range(10, 130, 2), k=batches)
    bert, seconds = Bert(True), 0.0
    for start in range(0, batches, 500):
        seconds += bert.seconds_for(part := lengths[start : start + 500])
        print(f"{start + len(part)} batches took {seconds:.1f} s. {bert.step.stats()}", flush=True)
    print(f"60 lengths, compiled: {seconds / batches * 1e3:.1f} ms, {reserved_mib():.0f} MiB")
    del bert
    (bert := Bert(True)).seconds_for([max(lengths)] * 20)
    print(f"the longest alone: {reserved_mib():.0f} MiB")
    bert = Bert(False)
    bert.seconds_for(lengths[:10])  # eager is timed without its own costs for a new length
    print(f"10 of the lengths, eager: {bert.seconds_for(lengths[:10] * 10) * 10:.1f} ms")


def new_lengths() -> None:
    """The two take turns, so that a change in the machine's speed meets both."""
    lengths = random.Random(0).sample(range(8, 508), 500)
    eager, compiled = Bert(False, 4), Bert(True, 4)
    eager.seconds_for(lengths[:30])
    turns = [
        (eager.seconds_for([first]), compiled.seconds_for([second]))
        for first, second in zip(lengths[30::2], lengths[31::2], strict=True)
    ]
    for name, seconds in zip(("eager", "compiled"), zip(*turns, strict=True), strict=True):
        whole, late = (statistics.mean(part) * 1e3 for part in (seconds, seconds[100:]))
        print(f"no length recurs, {name}: {whole:.1f} ms, and {late:.1f} after 100 of {len(turns)}")


def under_trainer(steps: int) -> None:
    import transformers

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *arguments: Any, **given: Any) -> None:
            times.append(time.perf_counter())

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(49152, (8 * steps, 512))]
    for compiled in (False, True):
        times: list[float] = []
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=8,
                max_steps=steps,
                bf16=True,
                save_strategy="no",
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(
                FIELD["llama"].model().model, arguments, train_dataset=rows, callbacks=[Clock()]
            )
            executors = stepgraph.compile_trainer(trainer) if compiled else {}
            start = time.perf_counter()
            trainer.train()
        steady = statistics.median(b - a for a, b in zip(times[-41:], times[-40:], strict=False))
        print(
            f"Trainer, compiled {compiled}: {steady * 1e3:.1f} ms a step, "
            f"{times[-1] - start:.1f} s in all"
        )
        for name, executor in executors.items():
            print(name, executor.stats())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="+", choices=[*ALL, "lengths", "new-lengths", "trainer"])
    parser.add_argument("--ways", default="clearing,keeping,chores-outside,busy,followed,eager")
    parser.add_argument("--batches", type=int, default=10_000, help="for lengths")
    parser.add_argument("--steps", type=int, default=100, help="for trainer")
    arguments = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    for what in arguments.what:
        if what == "lengths":
            many_lengths(arguments.batches)
        elif what == "new-lengths":
            new_lengths()
        elif what == "trainer":
            under_trainer(arguments.steps)
        else:
            one_workload(what, arguments.ways.split(","))


if __name__ == "__main__":
    main()
