#!/usr/bin/env python3
"""Runs real jobs with known delays, and without, and scores what `collscope analyze` says of them.

A saving is compared with the step time of the same job without its delay, which runs beside it so
that both meet the same load. Jobs whose files are in FOLDER already are only scored.

Exits 1 if a culprit or an onset is wrong; with --strict also if a saving is off by over 10%, or a
healthy job is given an onset.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from multiprocessing import Process
from pathlib import Path
from typing import Any

import cases
from cases import RANKS, Case


def build_mpi_job(folder: Path) -> None:
    if not (folder / "job").exists():
        source = Path(__file__).with_name("job.c")
        subprocess.run(["mpicc.openmpi", "-O1", "-g", "-o", folder / "job", source], check=True)


def run_mpi(collscope: Path, case: Case, out: Path) -> None:
    program = out.parent / "job"
    work = "compute" if case.computes else "sleep"
    job = [case.shape, work, case.steps, case.work_ms, case.slow_rank, case.delay_ms, case.onset]
    launch = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", RANKS, program]
    command = [str(word) for word in [collscope, "run", "--out", out, "--", *launch, *job]]
    settings = {
        "COLLSCOPE_BUFFER_SIZE": str(case.ring),
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    }
    # Two launchers that start at once can trip over each other's session folder.
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | settings | {"TMPDIR": scratch}
        done = subprocess.run(command, env=env, capture_output=True, check=True, timeout=300)
    (out / "step_ms").write_bytes(done.stdout)


def run_together(collscope: Path, chosen: set[Case], folder: Path) -> list[float]:
    """Runs the jobs that have no files yet, and gives the step time that each measured itself."""
    jobs = []
    for case in (case for case in chosen if not (folder / case.name / "step_ms").exists()):
        out = folder / case.name
        out.mkdir(parents=True, exist_ok=True)
        if case.source == "mpi":
            build_mpi_job(folder)
            jobs.append(Process(target=run_mpi, args=(collscope, case, out)))
        else:
            import gloo_steps

            jobs.append(Process(target=gloo_steps.run, args=(case, out)))
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    return [float((folder / case.name / "step_ms").read_text()) for case in chosen]


def score(collscope: Path, case: Case, folder: Path) -> tuple[bool, bool]:
    """Prints a line, and says whether the ranks and onset are right, and whether all else is."""
    times = run_together(collscope, {case, case.without_delay()}, folder)
    command = [str(collscope), "analyze", "--json", str(folder / case.name)]
    done = subprocess.run(command, capture_output=True, check=False)
    answer: dict[str, Any] = json.loads(done.stdout)
    culprits, onset = answer["culprits"], answer["onset_step"]
    line = f"{case.name}: {answer['verdict']} {culprits}, onset {onset}"
    if case.delay_ms == 0 or case.slow_rank < 0:
        right, close = not culprits, onset is None
    else:
        saved = max(times) - min(times)
        said = sum(saving["saving_ms"] for saving in answer["savings"])
        on_time = abs((onset or 0) - case.onset) <= 3 and (onset is None) == (case.onset == 0)
        right, close = culprits == [case.slow_rank] and on_time, abs(said / saved - 1) <= 0.1
        line += f", saving {said:.1f} ms against {saved:.1f} ({said / saved - 1:+.0%})"
    print(f"{'ok   ' if right and close else 'off  ' if right else 'WRONG'} {line}", flush=True)
    return right, close


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collscope", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sources", nargs="+", choices=["mpi", "dumps", "kineto"])
    parser.add_argument("--healthy", type=int, default=0, help="healthy runs of each source")
    parser.add_argument("--delayed", type=int, help="only this many of the runs with a delay")
    parser.add_argument("--strict", action="store_true")
    args = parser.parse_args()
    chosen = [case for source in args.sources for case in cases.delayed(source)[: args.delayed]]
    chosen += [case for source in args.sources for case in cases.healthy(source, args.healthy)]
    scores = [score(args.collscope.resolve(), case, args.folder.resolve()) for case in chosen]
    right, close = sum(one[0] for one in scores), sum(all(one) for one in scores)
    print(f"of {len(scores)} jobs, {right} have the right culprits and onset, {close} all figures")
    return int((close if args.strict else right) < len(scores))


if __name__ == "__main__":
    sys.exit(main())
