"""Runs a program on MPI under `collscope run`, and ends it as a scheduler would once it hangs."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from programs import Program

QUIET_SECONDS = 3.0
LAUNCHERS = {
    "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich": ["mpirun.mpich"],
}
ENVIRONMENT = {
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "UCX_TLS": "self,posix",
    "COLLSCOPE_SAMPLE_CAPACITY": "16",
}


def build(mpi: str, folder: Path) -> Path:
    """Compiles the ranks' program for one MPI, unless earlier jobs ran it."""
    binary = folder / f"mpi_rank.{mpi}"
    source = Path(__file__).with_name("mpi_rank.c")
    if not binary.exists():
        subprocess.run([f"mpicc.{mpi}", "-O1", "-g", "-rdynamic", source, "-o", binary], check=True)
    return binary


def run(program: Program, folder: Path, collscope: Path, mpi: str, binary: Path) -> None:
    """Runs the job until it ends or nothing moves any more."""
    world = len(program.calls)
    lines = [str(len(program.groups))] + [str(sum(1 << rank for rank in group)) for group in program.groups[1:]]
    lines += [f"{r} {c.op} {c.group} {c.count} {c.peer}" for r, calls in enumerate(program.calls) for c in calls]
    with tempfile.TemporaryDirectory() as scratch:
        text, counts = Path(scratch, "program"), Path(scratch, "counts")
        text.write_text("\n".join(lines))
        counts.write_bytes(bytes(world))
        launch = [*LAUNCHERS[mpi], "-np", str(world), str(binary), str(text), str(counts)]
        job = subprocess.Popen(
            [str(collscope), "run", "--out", str(folder), "--", *launch],
            env=os.environ | ENVIRONMENT | {"COLLSCOPE_BUFFER_SIZE": str(program.ring), "TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        before, moved = b"", time.monotonic()
        try:
            while job.poll() is None and time.monotonic() - moved < (QUIET_SECONDS if all(before) else 120):
                time.sleep(0.1)
                if (now := counts.read_bytes()) != before:
                    before, moved = now, time.monotonic()
        finally:
            job.terminate()
            job.wait()
