#!/usr/bin/env python3
"""Compare `collscope bench` on the host backend with Open MPI and MPICH.

Two ranks, f32, every input cache line rewritten before each call, the profiler on at weight 100
with its record file. The programs take turns, since a machine's speed drifts. A ratio is the median,
over the rounds, of an MPI's time over ours in that round, for the MPI that makes it smaller.

Needs `cargo build --release` and Debian's openmpi-bin, libopenmpi-dev, mpich and libmpich-dev.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
SIZES = [8 * 8**power for power in range(8)]
LEAST_RATIO = 0.85

# Microseconds by op and size.
Times = dict[tuple[str, int], float]


@dataclass(frozen=True)
class Case:
    op: str
    buffers: str
    target: float

    @property
    def name(self) -> str:
        return f"{self.op}-{self.buffers}"


CASES = [
    Case("allreduce", "private", 2.2),
    Case("allreduce", "shared", 2.7),
    Case("allgather", "private", 1.8),
]

# Each MPI's compiler and launcher. Both stay on this machine, and bind a rank to a core.
PEERS = {
    "Open MPI": (
        "mpicc.openmpi",
        (
            "mpirun.openmpi --allow-run-as-root -np 2 --bind-to core"
            " --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
        ),
    ),
    "MPICH": (
        "mpicc.mpich",
        "mpirun.mpich -launcher fork -hosts 127.0.0.1 -iface lo -np 2 -bind-to core",
    ),
}

# Without these, MPI pays for fresh pages in every large call, which doubles its time.
MPI_ENV = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "2000000000", "UCX_TLS": "sm,self"}


def run(command: list[str], extra_env: dict[str, str]) -> str:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("COLLSCOPE_", "NCCL_"))}
    done = subprocess.run(
        command, env=inherited | extra_env, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout


def time_mpi(command: list[str]) -> Times:
    rows = [line.split(",") for line in run(command, MPI_ENV).splitlines()]
    rows = [row for row in rows if row[0] in ("allreduce", "allgather")]
    return {(op, int(size)): float(us) for op, size, us in rows}


def time_collscope(binary: Path, case: Case, largest: int) -> Times:
    with tempfile.TemporaryDirectory() as out:
        command = [str(binary), "bench", "--op", case.op, "--buffers", case.buffers, "--ranks", "2"]
        command += ["-b", "8", "-e", str(largest), "-f", "8", "--rewrite-input"]
        command += ["--no-in-place", "--out", out, "--json"]
        rows = json.loads(run(command, {"COLLSCOPE_SAMPLING_WEIGHT": "100"}))["rows"]
    return {(row["op"], row["bytes"]): row["time_us"] for row in rows}


def build_peers(folder: Path, largest: int) -> dict[str, Callable[[], Times]]:
    peers: dict[str, Callable[[], Times]] = {}
    for name, (compiler, launcher) in PEERS.items():
        for tool in (compiler, launcher.split()[0]):
            if not shutil.which(tool):
                sys.exit(
                    f"{tool} is missing: apt install openmpi-bin libopenmpi-dev mpich libmpich-dev"
                )
        program = str(folder / compiler.replace("mpicc", "sweep"))
        run([compiler, "-O2", "-o", program, str(HERE / "compare-mpi/mpi_sweep.c")], {})
        peers[name] = partial(time_mpi, [*launcher.split(), program, str(largest)])
    return peers


def measure(programs: dict[str, Callable[[], Times]], rounds: int) -> list[dict[str, Times]]:
    """Each round's times, by program."""
    names = list(programs)
    taken = []
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        first = number % len(names)
        taken.append({name: programs[name]() for name in names[first:] + names[:first]})
    return taken


def report(case: Case, rounds: list[dict[str, Times]], sizes: list[int]) -> bool:
    """Prints the case's table, and returns whether it met its targets."""
    print(f"\n{case.op}, {case.buffers} buffers (median us)")
    print("".join(f"{title:>12}" for title in ["bytes", *PEERS, "collscope", "ratio"]))
    ratios = []
    for size in sizes:
        *peers, ours = ([r[name][case.op, size] for r in rounds] for name in [*PEERS, case.name])
        paired = ([a / b for a, b in zip(theirs, ours, strict=True)] for theirs in peers)
        ratios.append(min(map(statistics.median, paired)))
        cells = "".join(f"{statistics.median(us):12.3f}" for us in [*peers, ours])
        print(f"{size:12}{cells}{ratios[-1]:11.2f}x")
    checks = [
        ("geometric mean", statistics.geometric_mean(ratios), case.target),
        ("worst size", min(ratios), LEAST_RATIO),
    ]
    for what, ratio, target in checks:
        print(f"  {what}: {ratio:.2f}x, target {target}x: {'met' if ratio >= target else 'MISSED'}")
    return all(ratio >= target for _, ratio, target in checks)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--collscope", type=Path, default=HERE.parent / "target/release/collscope")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES])
    parser.add_argument("--max-bytes", type=int, default=SIZES[-1], help="a shorter sweep")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    args = parser.parse_args()
    if args.rounds < 1 or args.max_bytes < SIZES[0]:
        parser.error(f"--rounds must be at least 1 and --max-bytes at least {SIZES[0]}")
    if not args.collscope.is_file():
        parser.error(f"{args.collscope} is missing: run cargo build --release")

    cases = [case for case in CASES if not args.case or case.name in args.case]
    sizes = [size for size in SIZES if size <= args.max_bytes]
    with tempfile.TemporaryDirectory() as folder:
        programs = build_peers(Path(folder), sizes[-1])
        for case in cases:
            programs[case.name] = partial(time_collscope, args.collscope.resolve(), case, sizes[-1])
        times = measure(programs, args.rounds)
    met = [report(case, times, sizes) for case in cases]
    if sizes != SIZES:
        print(f"\nThe targets are for the whole sweep, up to {SIZES[-1]} bytes.")
    return 1 if args.check and not all(met) else 0


if __name__ == "__main__":
    sys.exit(main())
