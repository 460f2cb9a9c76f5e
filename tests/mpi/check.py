#!/usr/bin/env python3
"""Runs unmodified MPI programs under `collscope run`, and checks what it says of them.

    tests/mpi/check.py target/release/collscope openmpi mpich

An MPI is one of Debian's, or the folder that another is installed in. LAMMPS and HPCC are Debian's,
which are built for its Open MPI.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MELT = "/usr/share/lammps/examples/melt/in.melt"
HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "UCX_TLS": "self,sm",
}

Command = list[str]


@dataclass
class Setup:
    collscope: str
    mpi: str
    python: str

    def tool(self, name: str) -> str:
        return f"{self.mpi}/bin/{name}" if "/" in self.mpi else f"{name}.{self.mpi}"

    def build(self, compiler: str, source: str, *flags: str) -> str:
        program = os.path.abspath(Path(source).stem)
        usual = ["-g", "-O1", "-w", f"-Wl,-rpath,{self.mpi}/lib"]
        output([self.tool(compiler), *usual, str(HERE / source), "-o", program, *flags])
        return program

    def launch(self, ranks: int, *program: str) -> Command:
        return [self.tool("mpiexec"), "-np", str(ranks), *program]

    def profile(self, job: Command, *flags: str, status: int = 0) -> "Profiled":
        folder = tempfile.mkdtemp(dir=".")
        printed = output([self.collscope, "run", "--out", folder, *flags, "--", *job], status)
        report = json.loads(output([self.collscope, "report", "--json", folder]))
        verdict = json.loads(output([self.collscope, "analyze", "--json", folder], None))
        return Profiled(printed, report, verdict)


@dataclass
class Profiled:
    printed: str
    report: dict[str, Any]
    verdict: dict[str, Any]

    def expect_counts(self, expected: Counter[str]) -> None:
        counted: Counter[str] = Counter()
        for row in self.report["rows"]:
            counted[row["op"]] += row["ops"] * (row["op"] in expected)
        assert expected and +counted == +expected, f"counted {counted}, not {expected}"

    def expect_no_fault(self) -> None:
        # Ranks that share two cores can be late.
        assert self.verdict["verdict"] in ("healthy", "straggler"), self.verdict

    def expect_site(self, op: str, source: str, text: str) -> None:
        """Some `op` was called on a line of `source` that holds `text`."""
        lines = (HERE / source).read_text().splitlines()
        sites = [site for site in self.report["call_sites"] if site["op"] == op]
        ours = [site["line"] for site in sites if (site["file"] or "").endswith(source)]
        assert len(ours) == len(sites) and any(text in lines[at - 1] for at in ours), sites


def output(command: Command, status: int | None = 0) -> str:
    done = subprocess.run(["timeout", "-k5", "120", *command], capture_output=True, text=True, check=False)
    assert status in (None, done.returncode), f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
    assert "panicked" not in done.stderr, done.stderr
    return done.stdout


def own_counts(printed: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for op, ops in re.findall(r"^count (\w+) (\d+)$", printed, re.MULTILINE):
        counts[op] += int(ops)
    return counts


def same_with_and_without(setup: Setup, job: Command) -> Profiled:
    """Runs a program that prints its results and counts its own ops."""
    alone, run = output(job), setup.profile(job)
    assert "result" in alone and run.printed == alone, f"{run.printed}is not\n{alone}"
    run.expect_counts(own_counts(alone))
    return run


def every_call(setup: Setup) -> None:
    program = setup.build("mpicc", "calls.c", "-pthread")
    run = same_with_and_without(setup, setup.launch(4, program))
    run.expect_no_fault()
    run.expect_site("alltoallv", "calls.c", "MPI_Alltoallw")
    assert "solver" in {row["comm_name"] for row in run.report["rows"]}
    same_with_and_without(setup, setup.launch(4, program, "errors"))


def exceptions(setup: Setup) -> None:
    run = same_with_and_without(setup, setup.launch(1, setup.build("mpicxx", "throws.cc")))
    run.expect_site("allreduce", "throws.cc", "MPI_SUM")


def other_programs(setup: Setup) -> None:
    """One without MPI is left alone, and one with an unknown MPI gets its calls and a warning."""
    preload = json.loads(output([setup.collscope, "paths", "--json"]))["mpi_preload"]
    source, library = str(HERE / "other_abi.c"), os.path.abspath("libother.so")
    output(["cc", "-DLIBRARY", "-shared", "-fPIC", source, "-o", library])
    output(["cc", source, library, "-o", "other"])
    files, preloaded = os.listdir(), {**os.environ, "LD_PRELOAD": preload}
    plain, unknown = (
        subprocess.run(command, env=preloaded, capture_output=True, text=True, check=True)
        for command in (["cat", "/proc/self/maps"], ["./other"])
    )
    assert "libcollscope_mpi.so" in plain.stdout and "libcollscope.so" not in plain.stdout
    assert not plain.stderr and os.listdir() == files
    assert unknown.stdout == 2 * "1 2 3 4 5 6 7 8 9 10 11 12 gave 26\n"
    assert unknown.stderr.count("MPI calls are not recorded") == 1, unknown.stderr


def fortran(setup: Setup) -> None:
    for binding in ("MPIF_H", "USE_MPI", "MPI_F08"):
        program = setup.build("mpifort", "heat.F90", f"-D{binding}", "-fallow-argument-mismatch")
        run = same_with_and_without(setup, setup.launch(2, program))
        run.expect_no_fault()
        run.expect_site("allreduce", "heat.F90", "MPI_Allreduce")
        run.expect_site("recv", "heat.F90", "MPI_Irecv")
        # gfortran 12 gives a call without a buffer the line of the program's first statement.
        run.expect_site("barrier", "heat.F90", "")


def mpi4py(setup: Setup) -> None:
    library = {"openmpi": "libmpi.so.40", "mpich": "libmpich.so.12"}.get(setup.mpi)
    choice = f"MPI4PY_LIBMPI={library or setup.mpi + '/lib/libmpi.so'}"
    # The wheel wants MPICH by the name that its makers give it.
    folder = Path("lib").resolve()
    folder.mkdir()
    if setup.mpi == "mpich":
        (folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    path = f"LD_LIBRARY_PATH={folder}:{setup.mpi}/lib"
    job = setup.launch(2, "env", choice, path, setup.python, str(HERE / "objects.py"))
    same_with_and_without(setup, job).expect_no_fault()


def missed_collective(setup: Setup) -> None:
    job = setup.launch(3, setup.build("mpicc", "skip.c"))
    run = setup.profile(job, "--timeout", "3s", "--abort-on-hang", status=1)
    assert (run.verdict["verdict"], run.verdict["culprits"]) == ("missing_rank", [1]), run.verdict
    assert "skip.c:9" in json.dumps(run.verdict), run.verdict
    stacks = [(group["ranks"], group["frames"][0]["line"]) for group in run.verdict["stacks"]]
    assert stacks == [([1], 7), ([0, 2], 9)], run.verdict


def with_counting_tool(setup: Setup, *program: str) -> Command:
    """The other tool comes after ours, so it is also a test that both see each call once."""
    tool = setup.build("mpicc", "count_calls.c", "-shared", "-fPIC")
    return ["sh", "-c", f'LD_PRELOAD="$LD_PRELOAD {tool}" exec "$@"', "sh", *program]


def lammps(setup: Setup) -> None:
    def thermodynamics(printed: str) -> list[str]:
        return re.findall(r"^ +\d+ +[\d.]+ +-[\d.]+ .*$", printed, re.MULTILINE)

    melt = ("lmp", "-in", MELT, "-log", "none")
    alone = output(setup.launch(2, *with_counting_tool(setup, *melt)))
    run = setup.profile(setup.launch(2, *melt))
    assert len(thermodynamics(alone)) == 6 and thermodynamics(run.printed) == thermodynamics(alone)
    run.expect_counts(Counter(allreduce=2 * 90, broadcast=2 * 64, barrier=2 * 5))
    run.expect_counts(own_counts(alone))
    run.expect_no_fault()
    assert 250 <= run.report["steps"]["count"] <= 253, run.report["steps"]
    assert any("forward_comm" in (site["function"] or "") for site in run.report["call_sites"])


def exported_call_log(setup: Setup) -> None:
    """LAMMPS's calls, exported and read again, give the profile that its records give."""

    def sites(path: str) -> Counter[tuple[str, str, str]]:
        counted: Counter[tuple[str, str, str]] = Counter()
        for site in json.loads(output([setup.collscope, "report", "--json", path]))["call_sites"]:
            counted[site["op"], site["file"], site["function"]] += site["ops"]
        return counted

    job = setup.launch(2, "lmp", "-in", MELT, "-log", "none")
    output(["env", "COLLSCOPE_CALL_LOG=true", setup.collscope, "run", "--out", "job", "--", *job])
    output([setup.collscope, "export", "job", "--format", "jsonl", "--out", "calls.jsonl"])
    recorded, exported = sites("job"), sites("calls.jsonl")
    assert recorded and exported == recorded, (recorded - exported, exported - recorded)


def hpcc(setup: Setup) -> None:
    small = HPCC_INPUT.read_text().replace("1000         Ns", "200          Ns")
    Path("hpccinf.txt").write_text(small.replace("2            Ps", "1            Ps"))
    # How many calls it makes depends on its timing, so they are counted in the same run.
    run = setup.profile(setup.launch(2, *with_counting_tool(setup, "hpcc")))
    results = Path("hpccoutf.txt").read_text()
    assert "Success=1" in results and "FAILED" not in results, results
    run.expect_counts(own_counts(run.printed))
    run.expect_no_fault()


CHECKS: list[Callable[[Setup], None]] = [every_call, exceptions, fortran, mpi4py, missed_collective]
WITH_OPEN_MPI: list[Callable[[Setup], None]] = [lammps, exported_call_log, hpcc, other_programs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collscope", type=os.path.abspath)
    parser.add_argument("mpis", nargs="+")
    parser.add_argument("--python", default=sys.executable, help="a Python that has mpi4py")
    parser.add_argument("--only", nargs="+", help="the checks to run")
    args = parser.parse_args()
    os.environ.update(SETTINGS)
    for mpi in args.mpis:
        for check in CHECKS + (WITH_OPEN_MPI if mpi == "openmpi" else []):
            if args.only and check.__name__ not in args.only:
                continue
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                start = time.monotonic()
                check(Setup(args.collscope, mpi, args.python))
                print(f"{mpi}: {check.__name__} passed in {time.monotonic() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
