"""Times whole commands, with all of their child processes."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from imaging_io.compiled.jpeg.decoding import baseline_decoder, lossless_decoder
from imaging_io.compiled.jpeg.encoding import encoder
from imaging_io.compiled.jpeg2000.plan import plain_decoder
from transforms.core.run import PACKAGES

COMPILED = (baseline_decoder, lossless_decoder, encoder, plain_decoder)
K = TypeVar("K")
ROOT = Path(__file__).resolve().parent.parent
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
# A child's peak memory starts at its parent's, so the parent is a bare interpreter.
_TIMER = """
import os, sys, time
started = time.perf_counter()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_utime, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""
_WORKER_PEAK = """
import resource, sys, {0}
status = {0}.main()
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
_RSS_PER_MB = 1e6 if sys.platform == "darwin" else 1e3


class Cost(NamedTuple):
    wall: float  # seconds
    cpu: float  # seconds, user and system
    user: float  # seconds outside the kernel
    peak_mb: float  # resident memory of the largest single process
    output: str

    def less(self, start_up: "Cost") -> "Cost":
        return self._replace(
            wall=self.wall - start_up.wall, cpu=self.cpu - start_up.cpu, user=self.user - start_up.user
        )


def measure(
    command: Sequence[object], repeats: int = 1, before: Callable[[], object] = lambda: None, cold: Path | None = None
) -> Cost:
    """The median cost of a command that must succeed. Every tool's libraries are held to one thread a process.

    Its files are in the page cache, but for those in the folder `cold`, which the disk must deliver.
    """
    runs, words = [], [str(word) for word in command]
    for _ in range(repeats):
        before()
        os.sync()  # so that no run pays for writing out the last one's files
        _warm([word for word in words if not cold or str(cold) not in word])
        if cold:
            _evict(cold)
        runs.append(_run(words))
    return _median(runs)


def with_worker_peak(command: Sequence[str], before: Callable[[], object]) -> tuple[Cost, float]:
    """The cost of a command from `microtome`, and the peak MB of its largest worker, without the launcher."""
    python, _, module, *flags = command
    cost = measure([python, "-c", _WORKER_PEAK.format(module), *flags], before=before)
    return cost, int(cost.output.split()[-1]) / _RSS_PER_MB


def in_turns(tools: Mapping[K, Callable[[], Cost]], repeats: int) -> dict[K, Cost]:
    """Each tool's median cost. They take turns, so that a slow spell of the machine hurts all alike."""
    rounds = [{name: tool() for name, tool in tools.items()} for _ in range(repeats)]
    return {name: _median([costs[name] for costs in rounds]) for name in tools}


def _median(runs: Sequence[Cost]) -> Cost:
    return Cost(*(statistics.median(run[field] for run in runs) for field in range(4)), runs[-1].output)


def least_ms(action: Callable[[Any], object], items: Sequence[Any]) -> float:
    """CPU time for each item, in the best of three passes."""
    for codec in COMPILED:
        codec.load()
    times = []
    for _ in range(3):
        started = time.process_time()
        for item in items:
            action(item)
        times.append(time.process_time() - started)
    return 1000 * min(times) / len(items)


def microtome(job: str, python: str = sys.executable, /, **flags: object) -> list[str]:
    return [python, "-m", f"pipelines.{job}", *(f"--{name}={value}" for name, value in flags.items())]


def run_parts(
    parser: argparse.ArgumentParser, parts: Sequence[Callable[[argparse.Namespace, Path], None]], scratch_gb: int
) -> None:
    """Adds the flags that benchmarks of several parts share, and runs each part in a scratch folder of its own."""
    named = {part.__name__: part for part in parts}
    parser.add_argument("--only", choices=named, help="run one part")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", help=f"a folder with {scratch_gb} GB free (default: the temporary folder)")
    options = parser.parse_args()
    for name in [options.only] if options.only else named:
        with tempfile.TemporaryDirectory(dir=options.scratch) as work:
            named[name](options, Path(work).resolve())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for docs/benchmarks.md."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|")
    print(flush=True)


def _warm(command: list[str]) -> None:
    """Reads the files and folders that a command names, so that every tool finds them in the page cache.

    Also compiles our bytecode and codecs, as a machine does only once.
    """
    for package in PACKAGES:
        compileall.compile_dir(ROOT / package, quiet=1)
    for codec in COMPILED:
        codec.machine_code()
    for path in (Path(word.rpartition("=")[2]) for word in command if "/" in word):
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            with file.open("rb") as stream:
                while stream.read(2**20):
                    pass


def _evict(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run(command: list[str]) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        timer = [sys.executable, "-S", "-c", _TIMER, *command]
        report = subprocess.run(timer, stdout=subprocess.PIPE, stderr=log, cwd=ROOT, env=os.environ | _ONE_THREAD)
        log.seek(0)
        output = log.read()
    if report.returncode:
        raise SystemExit(f"{' '.join(command)} ended with status {report.returncode}:\n{output[-3000:]}")
    wall, cpu, user, peak = map(float, report.stdout.split())
    return Cost(wall, cpu, user, peak / _RSS_PER_MB, output)
