"""Races stepgraph against PyTorch and JAX on one GPU, in microseconds per training step.

The peers compile and warm up side by side, each in a process of its own. Then one contender runs
at a time: the median of 7 runs of about 0.1 s, each on the wall clock up to a read of the loss.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import stepfile
from field_models import FIELD
from library_models import LIBRARY_MODELS
from other_models import OTHERS
from small_models import ACTOR_CRITIC, PERCEPTRONS
from timing import Entrant, Figures, Step, time_step
from torch_peers import TORCH_PEERS
from workloads import WORKLOADS

OURS = "stepfile"
BEST = "best"
CONTENDERS = [*TORCH_PEERS, BEST, "jax", OURS]
MODELS = WORKLOADS | LIBRARY_MODELS | FIELD | OTHERS | PERCEPTRONS
SMALL = [*PERCEPTRONS, ACTOR_CRITIC]
JAX_WORKLOADS = ("mlp", "gpt-11m", "gpt2-124m")
# One pair compiles nothing, and the other compiles the same kernels.
SHARES_PROCESS_WITH = {"eager": "graph", "reduce-overhead": "compile+graph"}
# It keeps the choices that it makes by timing, and those of a busy GPU would outlast the race.
WARMS_UP_ALONE = "stepgraph"

Results = dict[str, dict[str, Figures]]
"""By workload, then by contender."""


def set_up(peer: str, workload: str) -> Callable[[], Step]:
    if peer == "jax":
        import jax_peer

        return partial(jax_peer.build, workload, WORKLOADS[workload])
    if peer == BEST:
        is_small = workload in SMALL or MODELS[workload].has_small_update
        other = "compile-all+graph" if is_small else "compile+graph"
        peer = "autotune+graph" if workload in WORKLOADS else other
    if workload == ACTOR_CRITIC:
        return TORCH_PEERS[peer].set_up_actor_critic()
    return TORCH_PEERS[peer].set_up(MODELS[workload])


def entrants(workload: str, contenders: list[str]) -> list[str]:
    runs = {"jax": workload in JAX_WORKLOADS, OURS: workload in stepfile.STEP_FILES}
    return [name for name in contenders if runs.get(name, True)]


@contextmanager
def reporting_failure(workload: str, peer: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        print(f"{workload}, {peer} failed:\n{traceback.format_exc(-4)}", file=sys.stderr)


def run_peers(workload: str, peers: list[str], pipe: Connection) -> None:
    """A peer process: warms up, says so, waits for its turn, and sends its figures."""
    warm, waiting = {}, {}
    for peer in peers:
        with reporting_failure(workload, peer):
            entrant = Entrant(partial(set_up, peer, workload))
            if peer == WARMS_UP_ALONE:
                waiting[peer] = entrant
            else:
                warm[peer] = entrant.warm_up()
    pipe.send("warm")
    pipe.recv()
    for peer, entrant in waiting.items():
        with reporting_failure(workload, peer):
            warm[peer] = entrant.warm_up()
    pipe.send({peer: time_step(step) | costs for peer, (step, costs) in warm.items()})
    with suppress(EOFError):
        pipe.recv()  # leaving the GPU would disturb the next one's turn


@contextmanager
def peer_process(workload: str, peers: list[str]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_peers, args=(workload, peers, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    except BaseException:
        process.terminate()
        raise
    finally:
        ours.close()
        process.join()


def note(results: Results, workload: str, contender: str, figures: Figures) -> None:
    """Prints them at once, so that a race that is cut short still gives what it has timed."""
    results[workload][contender] = figures
    print(f"{workload}, {contender}: {json.dumps(figures)}", file=sys.stderr, flush=True)


def race_peers(peers: list[str], results: Results) -> None:
    """Returns once every peer process has ended. One that dies leaves its figures out."""
    with ExitStack() as processes:
        turns = []
        for workload in results:
            groups: dict[str, list[str]] = {}
            for peer in entrants(workload, peers):
                groups.setdefault(SHARES_PROCESS_WITH.get(peer, peer), []).append(peer)
            for group in groups.values():
                turns.append((workload, processes.enter_context(peer_process(workload, group))))
        for _, pipe in turns:
            with suppress(EOFError, ConnectionError):
                pipe.recv()
        for workload, pipe in turns:
            with suppress(EOFError, ConnectionError):
                pipe.send("go")
                for peer, figures in pipe.recv().items():
                    note(results, workload, peer, figures)


def race_stepfile(program: Path, results: Results) -> None:
    for workload in results:
        if workload not in stepfile.STEP_FILES:
            continue
        try:
            device, figures = stepfile.bench(program, workload)
            note(results, workload, OURS, figures)
            print(f"{workload}, {OURS} ran on {device}", file=sys.stderr)
        except stepfile.BenchError as error:
            print(f"{workload}, {OURS} failed: {error}", file=sys.stderr)


def print_table(
    title: str,
    results: Results,
    columns: list[str],
    cell: Callable[[dict[str, Figures], str], str | None],
) -> None:
    print(f"\n{title:20}" + "".join(f"{name:>19}" for name in columns))
    for workload, row in results.items():
        cells = (cell(row, name) if name in row else None for name in columns)
        print(f"{workload:20}" + "".join(f"{text or '-':>19}" for text in cells))


def print_speed_ups(ours: str, results: Results, peers: list[str]) -> None:
    rows = {workload: row for workload, row in results.items() if ours in row}
    print_table(
        f"{ours}'s speed-up",
        rows,
        peers,
        lambda row, peer: f"{row[peer]['us'] / row[ours]['us']:.2f}x",
    )
    means = []
    for peer in peers:
        ratios = [row[peer]["us"] / row[ours]["us"] for row in rows.values() if peer in row]
        means.append(f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "-")
    print(f"{'geometric mean':20}" + "".join(f"{mean:>19}" for mean in means))


def print_report(card: str, results: Results, contenders: list[str]) -> None:
    def memory(figure: str, row: dict[str, Figures], name: str) -> str | None:
        is_known = name != "jax" and figure in row[name]  # JAX has its own pool
        return f"{row[name][figure]:.0f}" if is_known else None

    print(f"{card}, torch {torch.__version__}")
    print_table("us per step", results, contenders, lambda row, name: f"{row[name]['us']:.1f}")
    peers = [name for name in contenders if name not in (OURS, WARMS_UP_ALONE)]
    for ours in contenders:
        if peers and ours not in peers:
            print_speed_ups(ours, results, peers)
    print_table(
        "host us per step", results, contenders, lambda row, name: f"{row[name]['host_us']:.1f}"
    )
    print_table("MiB held", results, contenders, partial(memory, "held_mib"))
    print_table("MiB at the peak", results, contenders, partial(memory, "peak_mib"))


def names_from(choices: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        groups = (
            {"small": SMALL, "field": [*FIELD], "others": [*OTHERS]}
            if ACTOR_CRITIC in choices
            else {}
        )
        given = (name for word in text.split(",") for name in groups.get(word, [word]))
        names = list(dict.fromkeys(given))
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f'"{name}" is not one of {", ".join(choices)}')
        return names

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        type=names_from([*MODELS, ACTOR_CRITIC]),
        default=",".join(WORKLOADS),
        help=f"also {', '.join(LIBRARY_MODELS)}; `field` or any of {', '.join(FIELD)}; "
        f"`others` or any of {', '.join(OTHERS)}; "
        f"`small` or any of {', '.join(SMALL)} (default: %(default)s)",
    )
    parser.add_argument(
        "--peers",
        type=names_from(CONTENDERS),
        default=f"graph,{OURS}",
        help=f"any of {','.join(CONTENDERS)} (default: %(default)s)",
    )
    parser.add_argument(
        "--program",
        type=Path,
        default=stepfile.ROOT / "build/stepgraph",
        help="the stepgraph command (default: build/stepgraph)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    args = parser.parse_args()
    if OURS in args.peers and not args.program.is_file():
        parser.error(f"{args.program} is missing. Run `make build`, or name it with --program.")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent} for --json")
    if not torch.cuda.is_available():
        parser.error("the race needs an NVIDIA GPU, and torch finds none")
    return args


def main() -> int:
    args = parse_arguments()
    results: Results = {workload: {} for workload in args.workloads}
    if OURS in args.peers:
        race_stepfile(args.program.resolve(), results)
    race_peers([name for name in args.peers if name != OURS], results)

    card = torch.cuda.get_device_name()
    print_report(card, results, args.peers)
    if args.json:
        report = {"device": card, "torch": torch.__version__, "results": results}
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    complete = all(len(row) == len(entrants(name, args.peers)) for name, row in results.items())
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
