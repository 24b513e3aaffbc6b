"""Streams that only order each other share one graph, and still get eager's order."""

import pytest
import torch

import stepgraph
from following.harness import like_eager

CALLS = 8
LONG = 20_000_000  # cycles, for which a stream is held up


def numbered(gpu):
    return [torch.full((1024,), float(number), device=gpu) for number in range(CALLS)]


def test_a_step_on_three_streams_is_one_graph(gpu):
    sides = torch.cuda.Stream(), torch.cuda.Stream()

    def step(x):
        own, parts = torch.cuda.current_stream(), []
        doubled = x * 2
        for side in sides:
            side.wait_stream(own)
            with torch.cuda.stream(side):
                parts.append(doubled.sin())
            own.wait_event(side.record_event())
            parts[-1].record_stream(own)
        return parts[0] + parts[1]

    run = stepgraph.compile(step)
    for x in numbered(gpu):
        torch.testing.assert_close(run(x), 2 * (2 * x).sin())
    assert run.stats().captures == 1
    assert not [each for each in run.stats().reasons if "splits the graph" in repr(each)]


@like_eager
def test_an_event_from_the_step_is_waited_for_after_it(compile, gpu):
    reader, done, total = torch.cuda.Stream(), torch.cuda.Event(), torch.zeros(1024, device=gpu)

    @compile
    def run(x):
        total.add_((x @ torch.ones(1024, 1024, device=gpu)).sqrt())
        done.record()

    seen = []
    for x in numbered(gpu):
        run(x)
        reader.wait_event(done)
        with torch.cuda.stream(reader):
            seen.append(total.clone())
        torch.cuda.synchronize()
    return seen


@like_eager
def test_a_side_stream_is_busy_before_the_step_and_after_it(compile, gpu):
    side, box = torch.cuda.Stream(), torch.zeros(1024, device=gpu)

    @compile
    def run(x):
        own = x.cos()
        with torch.cuda.stream(side):
            box.mul_(3)
        return own + 1

    seen, batches = [], numbered(gpu)
    torch.cuda.synchronize()
    for number, x in enumerate(batches):
        with torch.cuda.stream(side if number % 2 else None):
            torch.cuda._sleep(LONG)
        with torch.cuda.stream(side):
            box.copy_(x)
        seen.append(run(x))
        with torch.cuda.stream(side):
            seen.append(box.clone())
        torch.cuda.synchronize()
    return seen


@like_eager
def test_the_host_waits_for_an_event_inside_the_step(compile, gpu):
    total = torch.zeros(1024, device=gpu)

    @compile
    def run(x):
        total.add_(x)
        done = torch.cuda.current_stream().record_event()
        done.synchronize()
        return done.query(), total * 2

    return [run(x) for x in numbered(gpu)]


def test_timing_events_stay_round_their_work(gpu):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def step(x):
        y = x + 1
        start.record()
        y = y @ y
        end.record()
        return y.sum()

    run = stepgraph.compile(step)
    for _ in range(CALLS):
        assert float(run(torch.zeros(8, 8, device=gpu))) == pytest.approx(512)
    assert run.stats().captures == 3
