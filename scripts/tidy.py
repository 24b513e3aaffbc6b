"""Runs clang-tidy on the project's sources in parallel, and remembers which have passed.

A pass is remembered by the contents of the source and of the project headers that it includes, the
flags, the checks and the versions of the tools. So it holds for every clone on the machine. Off
the branch main, it also leaves out what has not changed against that.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
DROPPED_WITH_PATH = {"-o", "-c", "-MF", "-MT"}
DROPPED = {"-MD", "-MMD", "-Winvalid-pch", "-fpch-preprocess", "-Werror"}


@cache
def included_names(path: Path) -> list[str]:
    return [name.decode() for name in INCLUDE.findall(path.read_bytes())]


@dataclass(frozen=True)
class Source:
    path: Path
    directory: Path
    flags: tuple[str, ...]

    @cached_property
    def inputs(self) -> set[Path]:
        """The source and what it includes, through any number of steps, outside system folders."""
        folders = [self.directory / flag[2:] for flag in self.flags if flag.startswith("-I")]
        found, pending = {self.path}, [self.path]
        while pending:
            path = pending.pop()
            for name in included_names(path):
                candidates = (folder / name for folder in [path.parent, *folders])
                header = next((each.resolve() for each in candidates if each.is_file()), None)
                if header and header not in found:
                    found.add(header)
                    pending.append(header)
        return found

    def key(self, tools: str) -> str:
        files = [
            f"{path} {hashlib.sha256(path.read_bytes().replace(bytes(ROOT), b'')).hexdigest()}"
            for path in [ROOT / ".clang-tidy", *self.inputs]
        ]
        parts = [tools, shlex.join(self.flags), *files]
        portable = sorted(part.replace(str(ROOT), "") for part in parts)
        return hashlib.sha256("\n".join(portable).encode()).hexdigest()


@cache
def module_flags(precompiled: Path) -> tuple[str, ...]:
    """Has clang parse these headers once, as a module. It cannot read GCC's precompiled form."""
    folder = precompiled.with_name("tidy")
    folder.mkdir(exist_ok=True)
    header, module_map = folder / "precompiled.h", folder / "precompiled.modulemap"
    # A module is built again when its files have been written.
    for path, text in (
        (header, precompiled.read_text()),
        (module_map, f'module precompiled [system] {{ header "{header.name}" export * }}\n'),
    ):
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    return (
        "-fmodules",
        "-fno-implicit-module-maps",
        "-fmodules-validate-system-headers",
        f"-fmodule-map-file={module_map}",
        f"-fmodules-cache-path={folder}",
        f"-include{header}",
    )


def clang_flags(command: str) -> Iterator[str]:
    words = iter(shlex.split(command)[1:])
    for word in words:
        if word in DROPPED_WITH_PATH:
            next(words)
        elif word == "-include":
            yield from module_flags(Path(next(words)))
        elif word not in DROPPED:
            yield word
    yield "-Wno-unknown-warning-option"


def read_sources(build: Path) -> list[Source]:
    """What the build compiles: a whole folder at a time, mostly. Generated code is left out."""
    database = build / "compile_commands.json"
    if not database.exists():
        sys.exit(f"{database} is missing. Run `make build` first.")
    sources = {}
    for entry in json.loads(database.read_text()):
        directory = Path(entry["directory"])
        path = (directory / entry["file"]).resolve()
        if path.parent.name == "Unity" or not path.is_relative_to(build):
            sources[path] = Source(path, directory, tuple(clang_flags(entry["command"])))
    return list(sources.values())


def select(sources: list[Source], files: list[Path]) -> list[Source]:
    """The sources that are one of the files, or include one."""
    wanted = {file.resolve() for file in files}
    for file in wanted:
        if not any(file in source.inputs for source in sources):
            sys.exit(f"The build does not use {file}. Check the name, or run `make build`.")
    return [source for source in sources if wanted & source.inputs]


def changed_against_main(sources: list[Source]) -> list[Source]:
    """All of them on main itself or without it, and after a change to the checks or the flags."""

    def git(*words: str) -> list[str]:
        run = subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True, check=False)
        return run.stdout.splitlines()

    base = git("merge-base", "HEAD", "main")
    if not base or base == git("rev-parse", "HEAD"):
        return sources
    names = git("diff", "--name-only", *base) + git("ls-files", "--others", "--exclude-standard")
    if any(name.startswith((".clang-tidy", "CMake", "cmake/", "requirements/")) for name in names):
        return sources
    changed = {ROOT / name for name in names}
    return [source for source in sources if changed & source.inputs]


def check(source: Source, marker: Path) -> bool:
    start = time.monotonic()
    command = [str(CLANG_TIDY), "--quiet", str(source.path), "--", *source.flags]
    run = subprocess.run(command, cwd=source.directory, capture_output=True, check=False)
    passed = run.returncode == 0
    name = source.path.stem.removeprefix("unity_").removesuffix("_cxx")
    report = f"{'ok' if passed else 'FAILED'} {name}"
    report += f" ({time.monotonic() - start:.0f} s)\n"
    if passed:
        marker.touch()
    else:
        report += (run.stdout + run.stderr).decode(errors="replace")
    print(report, end="", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="sources or headers (default: all)")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()

    sources = read_sources(args.build.resolve())
    sources = select(sources, args.files) if args.files else changed_against_main(sources)
    passes = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepgraph-tidy"
    passes.mkdir(parents=True, exist_ok=True)
    tools = f"clang-tidy {version('clang-tidy')}, torch {version('torch')}"
    markers = {source: passes / source.key(tools) for source in sources}
    due = [source for source in sources if not markers[source].exists()]

    with ThreadPoolExecutor(args.jobs) as pool:
        failed = list(pool.map(lambda source: check(source, markers[source]), due)).count(False)
    print(f"clang-tidy: {len(due)} checked, {failed} failed, {len(sources) - len(due)} unchanged")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
