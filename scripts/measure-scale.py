#!/usr/bin/env python3
"""Times `analyze` and `report` on the folders that benches/large_job.rs wrote, and merely reading them.

usage: measure-scale.py COLLSCOPE FOLDER...
The plain read opens each file and reads as many bytes as `analyze` did, in one piece.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 3


def bytes_read() -> int:
    """What this process and its ended children have read."""
    return int(Path("/proc/self/io").read_text().split()[1])


def measure(command: list[str]) -> tuple[float, float, float, int, bytes]:
    """The median wall and CPU seconds, and the last run's peak MB, bytes read and output."""
    walls, cpus = [], []
    for _ in range(RUNS):
        with tempfile.TemporaryFile() as out:
            before, start = bytes_read(), time.perf_counter()
            process = subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL)
            usage = os.wait4(process.pid, 0)[2]
            walls.append(time.perf_counter() - start)
            cpus.append(usage.ru_utime + usage.ru_stime)
            read = bytes_read() - before
            out.seek(0)
            output = out.read()
    return statistics.median(walls), statistics.median(cpus), usage.ru_maxrss / 1024, read, output


def plain_read(folder: Path, total: int) -> float:
    """The median CPU seconds that it takes to read so many bytes from the folder's files."""
    files = list(folder.iterdir())
    buffer, times = bytearray(total // len(files)), []
    for _ in range(RUNS):
        start = time.process_time()
        for path in files:
            with path.open("rb", buffering=0) as file:
                file.readinto(buffer)
        times.append(time.process_time() - start)
    return statistics.median(times)


def main() -> None:
    collscope, *folders = sys.argv[1:]
    for folder in folders:
        for name, flags in [("analyze", ["--json"]), ("report", []), ("report", ["--html", "-"])]:
            wall, cpu, peak, read, output = measure([collscope, name, folder, *flags])
            line = f"{folder} {' '.join([name, *flags])}: {wall:.2f} s, {cpu:.2f} s of CPU, {peak:.0f} MB"
            if name == "analyze":
                answer, plain = json.loads(output), plain_read(Path(folder), read)
                line += f"; {answer['verdict']} {answer['culprits']}; read {read / 1e6:.0f} MB"
                line += f", which alone takes {plain:.2f} s of CPU ({cpu / plain:.1f}x)"
            print(line, flush=True)


if __name__ == "__main__":
    main()
