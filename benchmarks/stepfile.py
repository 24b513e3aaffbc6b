"""stepgraph's own entry in the race: the command, run on the workload's step file."""

import json
import subprocess
from pathlib import Path

from small_models import SIZES, mlp_overrides
from timing import Figures
from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
TOPOLOGY = "parallel"
FIGURES = ("us", "spread", "host_us", "held_mib", "startup_s")
STEP_FILES = {name: [f"configs/{name}.yaml"] for name in WORKLOADS} | {
    name: ["configs/mlp.yaml", *(f"--set={override}" for override in mlp_overrides(*size))]
    for name, size in SIZES.items()
}
"""The arguments that name each workload's step file."""


class BenchError(Exception):
    """`stepgraph bench` gave no figures."""


def bench(program: Path, workload: str) -> tuple[str, Figures]:
    """Returns the device that the command ran on, and what it measured."""
    command = [str(program), "bench", *STEP_FILES[workload], "--only", TOPOLOGY, "--json"]
    try:
        run = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(str(error)) from error
    try:
        report = json.loads(run.stdout)
        result = {entry["name"]: entry for entry in report["results"]}[TOPOLOGY]
        return report["device"], {key: float(result[key]) for key in FIGURES}
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"cannot read {run.stdout[:200]!r}: {error!r}") from error
