#!/usr/bin/env python3
"""Runs the jobs of verdicts.c under `collscope run`, and checks the verdict on each.

    tests/mpi/verdicts.py target/release/collscope openmpi mpich
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from check import SETTINGS, Setup, output

RANKS = 4
# So few ops that the rings of the longer jobs wrap, and each at another place.
SHORT_RING = 32


@dataclass
class Case:
    job: str
    verdict: str
    culprits: tuple[int, ...] = (2,)
    suspects: tuple[int, ...] = ()
    says: str = "verdicts.c:"
    ring: int = 2048


CASES = [
    Case("legal", "healthy", (), says=""),
    Case("legal", "healthy", (), says="", ring=SHORT_RING),
    Case("halo_stop", "missing_rank", ring=SHORT_RING),
    Case("halo_stop_large", "missing_rank", ring=SHORT_RING),
    Case("halo_finalize", "missing_rank", says="rank 2 is in finalize"),
    Case("ring_stop", "missing_rank"),
    Case("subgroup_chain", "missing_rank", says="held up as well"),
    Case("finalize_early", "missing_rank", says="rank 2 is in finalize"),
    Case("extra_call", "mismatch", says="extra call"),
    Case("killed", "dead_rank", says=""),
    Case("frozen", "dead_rank", says="froze"),
    Case("other_op", "mismatch", says="nonblocking allreduce"),
    Case("other_root", "mismatch", says="root rank 1"),
    Case("crossed_order", "deadlock"),
    Case("short_receive", "mismatch", (), (1, 2)),
    Case("other_tag", "deadlock", (), (1, 2), says="with tag 6"),
    Case("both_send_first", "deadlock", (), (1, 2)),
    Case("wildcard_deadlock", "deadlock", (), (0, 1, 2, 3)),
    Case("wildcard_stop", "missing_rank"),
    Case("probe_stop", "missing_rank"),
    Case("waitany_stop", "missing_rank"),
    Case("polling_stop", "missing_rank"),
    Case("never_waits", "missing_rank"),
]


def record(setup: Setup, program: str, case: Case, timeout: float) -> str:
    """Runs a job until it ends or hangs, and gives the folder of its records."""
    limit = 100 if case.verdict == "healthy" else timeout
    folder = tempfile.mkdtemp(prefix=f"{case.job}-", dir=os.path.dirname(program))
    run = [setup.collscope, "run", "--out", folder, "--timeout", f"{limit}s", "--abort-on-hang", "--"]
    job = ["env", f"COLLSCOPE_BUFFER_SIZE={case.ring}", *run, *setup.launch(RANKS, program, case.job)]
    # A busy machine can keep a rank away for the whole timeout before the fault has happened.
    if output(job, None).count("ready") < RANKS and limit < 30:
        return record(setup, program, case, 2 * timeout)
    return folder


def judge(setup: Setup, folder: str, case: Case) -> str | None:
    """What is wrong with the verdict, if anything."""
    analyze = [setup.collscope, "analyze", folder]
    answer, text = json.loads(output([*analyze, "--json"], None)), output(analyze, None)
    found = (answer["verdict"], tuple(answer["culprits"]), tuple(answer["suspects"]))
    # Ranks that share two cores can be late.
    late = (case.verdict, found[0]) == ("healthy", "straggler")
    # MPICH's launcher kills all ranks at once, and the process that it names may be any of them.
    unnamed = case.job == "killed" and "mpich" in setup.mpi and found[:2] == ("dead_rank", ())
    right = late or unnamed or (found == (case.verdict, case.culprits, case.suspects) and case.says in text)
    return None if right else f"{setup.mpi}: expected {case}, but {folder} gives\n{text}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collscope", type=os.path.abspath)
    parser.add_argument("mpis", nargs="+")
    parser.add_argument("--only", nargs="+", help="the jobs to run")
    parser.add_argument("--timeout", type=float, default=2, help="seconds until an op counts as hung")
    parser.add_argument("--keep", help="a folder in which to keep the records")
    args = parser.parse_args()
    os.environ.update(SETTINGS)
    cases = [case for case in CASES if not args.only or case.job in args.only]
    wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        home = os.path.abspath(args.keep or scratch)
        for mpi in args.mpis:
            os.chdir(tempfile.mkdtemp(prefix=f"{os.path.basename(mpi)}-", dir=home))
            setup = Setup(args.collscope, mpi, sys.executable)
            program = setup.build("mpicc", "verdicts.c", "-pthread")
            with ThreadPoolExecutor(2) as pool:
                runs = [pool.submit(record, setup, program, case, args.timeout) for case in cases]
            faults = [fault for run, case in zip(runs, cases) if (fault := judge(setup, run.result(), case))]
            print(*faults, f"{mpi}: {len(cases) - len(faults)} of {len(cases)} right", sep="\n", flush=True)
            wrong += len(faults)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
