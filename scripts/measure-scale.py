#!/usr/bin/env python3
"""Times `analyze` and `report` on the folders that benches/large_job.rs wrote, and merely reading them.

usage: measure-scale.py COLLSCOPE FOLDER...
The plain read opens each file and reads once the parts that strace sees `analyze` read of one.
"""

import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RUNS = 3
READERS = 16


def run(command: list[str]) -> tuple[float, float, float, bytes]:
    """The wall and CPU seconds, the peak MB and the output."""
    with tempfile.TemporaryFile() as out:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL)
        usage = os.wait4(process.pid, 0)[2]
        wall = time.perf_counter() - start
        out.seek(0)
        return wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, out.read()


def needed_parts(command: list[str], file: Path) -> list[range]:
    """The bytes of the file that the command reads, with parts that touch joined."""
    trace = ["strace", "-f", "--seccomp-bpf", "-s0", "-e", "trace=pread64", "-P", str(file)]
    log = subprocess.run([*trace, *command], capture_output=True, text=True, check=False).stderr
    reads = sorted((int(at), int(size)) for at, size in re.findall(r"(\d+)\) += (\d+)", log))
    parts: list[range] = []
    for at, size in reads:
        last = parts.pop() if parts and at <= parts[-1].stop else range(at, at)
        parts.append(range(last.start, max(last.stop, at + size)))
    if not parts:
        sys.exit(f"strace saw no read of {file}:\n{log}")
    return parts


def read_parts(files: list[Path], parts: list[range]) -> None:
    for path in files:
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            for part in parts:
                os.pread(file.fileno(), len(part), part.start)


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare_with_reading(analyze: list[str], folder: Path) -> None:
    files = sorted(folder.resolve().iterdir())
    parts = needed_parts(analyze, files[0])
    print(f"  it needs {sum(map(len, parts)) * len(files) / 1e6:.0f} MB, in {len(parts)} parts a file")

    def cached() -> tuple[float, float]:
        # The kernel's time alone, so that Python's does not flatter the ratio.
        ours, before = run(analyze)[1], resource.getrusage(resource.RUSAGE_SELF).ru_stime
        read_parts(files, parts)
        return ours, resource.getrusage(resource.RUSAGE_SELF).ru_stime - before

    def from_disk() -> tuple[float, float]:
        evict(files)
        ours = run(analyze)[0]
        evict(files)
        start = time.perf_counter()
        with ThreadPoolExecutor(READERS) as pool:
            list(pool.map(lambda first: read_parts(files[first::READERS], parts), range(READERS)))
        return ours, time.perf_counter() - start

    ways: dict[str, Callable[[], tuple[float, float]]]
    ways = {"CPU time, cached": cached, "wall time, from the disk": from_disk}
    for name, way in ways.items():
        ours, plain = (statistics.median(times) for times in zip(*(way() for _ in range(RUNS))))
        print(f"  {name}: {ours:.2f} s against {plain:.2f} s ({ours / max(plain, 1e-3):.1f}x)", flush=True)


def main() -> None:
    collscope, *folders = sys.argv[1:]
    for folder in folders:
        for name, flags in [("report", []), ("report", ["--html", "-"]), ("analyze", ["--json"])]:
            # The first runs bring the files into the page cache, which one alone may not do.
            runs = [run([collscope, name, folder, *flags]) for _ in range(2 * RUNS)][RUNS:]
            wall, peak = statistics.median(one[0] for one in runs), max(one[2] for one in runs)
            print(f"{folder} {' '.join([name, *flags])}: {wall:.2f} s, {peak:.0f} MB", flush=True)
        answer = json.loads(runs[0][3])
        print(f"  {answer['verdict']} {answer['culprits']}")
        compare_with_reading([collscope, "analyze", folder], Path(folder))


if __name__ == "__main__":
    main()
