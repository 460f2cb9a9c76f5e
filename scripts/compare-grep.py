#!/usr/bin/env python3
"""Time `collscope analyze` against `grep -c` on large generated logs, each of which ends in a crash.

collscope must name the rank that crashed. The two commands take turns, on a file that is in the
page cache.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRASH = ROOT / "testdata/causes-run/exception/job.log"
CULPRIT = 2


def steps(step: int) -> str:
    return (
        f"[rank{step % 4}]:2025-02-14 09:{step // 60 % 60:02}:{step % 60:02} INFO step {step} "
        f"| loss {random.random() * 3:.4f} | lr 2.0e-04 | grad norm {random.random():.3f} "
        f"| tokens/s {random.randrange(9000, 9999)} | error rate 0.01 | timeouts 0\n"
    )


def bars(step: int) -> str:
    done = step % 100
    bar = ("█" * (done // 10)).ljust(10)
    end = "\n" if done == 99 else ""
    return f"\r\x1b[32mEpoch 3: {done:3}%|{bar}| {done}/100 [01:12<00:41, 1.37it/s]\x1b[0m{end}"


def caught(step: int) -> str:
    """A traceback that the program survives, once in 10,000 lines."""
    traceback = (
        "Traceback (most recent call last):\n"
        '  File "data.py", line 31, in load\n'
        "    image = decode(path)\n"
        "OSError: image file is truncated\n"
    )
    return steps(step) + (traceback if step % 10_000 == 0 else "")


def nccl(step: int) -> str:
    """Every other line is one of NCCL's that records no call."""
    rank = step % 4
    return steps(step) + (
        f"node1:{23052 + rank}:{23152 + rank} [{rank}] NCCL INFO Channel {step % 16:02}/0 : "
        f"{rank}[{rank}] -> {(rank + 1) % 4}[{(rank + 1) % 4}] via P2P/CUMEM/read\n"
    )


KINDS: dict[str, Callable[[int], str]] = {
    "steps": steps,
    "bars": bars,
    "caught": caught,
    "nccl": nccl,
}


def write(path: Path, line: Callable[[int], str], size: int) -> None:
    random.seed(1)
    block = "".join(map(line, range(40_000))).encode()
    with path.open("wb") as log:
        while log.tell() < size:
            log.write(block)
        log.write(CRASH.read_bytes())


def run(command: list[str]) -> tuple[float, float, int, bytes]:
    """The seconds that it took, those of processor time, its peak memory in KiB, and its output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collscope", default=str(ROOT / "target/release/collscope"))
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    args = parser.parse_args()
    print("log     grep -c  collscope  ratio (range)       of CPU time  peak memory")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for kind in args.kinds:
            write(path, KINDS[kind], args.megabytes * 10**6)
            grep = ["grep", "-c", "Traceback", str(path)]
            analyze = [args.collscope, "analyze", "--json", str(path)]
            pairs = [(run(grep), run(analyze)) for _ in range(args.repeats)]
            if json.loads(pairs[0][1][3])["culprits"] != [CULPRIT]:
                print(f"{kind}: rank {CULPRIT} was not named", file=sys.stderr)
                return 1
            ratios = [ours[0] / theirs[0] for theirs, ours in pairs]
            cpu = statistics.median(ours[1] / theirs[1] for theirs, ours in pairs)
            times = [statistics.median(pair[side][0] for pair in pairs) for side in (0, 1)]
            print(
                f"{kind:7} {times[0]:5.2f} s  {times[1]:7.2f} s  {statistics.median(ratios):.2f} "
                f"({min(ratios):.2f} to {max(ratios):.2f})  {cpu:10.2f}  "
                f"{max(ours[2] for _, ours in pairs) // 1024:8} MB"
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
