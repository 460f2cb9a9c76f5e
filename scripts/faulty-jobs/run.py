#!/usr/bin/env python3
"""Runs real jobs with random faults on gloo and MPI, and checks that no innocent rank is blamed.

Each job's files stay in FOLDER/BACKEND-SEED. A job that is there already is only scored again.
gloo needs PyTorch, and the MPIs need Debian's openmpi-bin, libopenmpi-dev, mpich and libmpich-dev.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mpi_job
from programs import generate

BACKENDS = ["gloo", "openmpi", "mpich"]
OUTCOMES = ["named", "suspected", "not named", "innocent blamed"]


def record(backend: str, seed: int, args: argparse.Namespace) -> None:
    """Runs one job, unless its files are there."""
    folder = args.folder / f"{backend}-{seed}"
    if (folder / "truth.json").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "files").mkdir(parents=True)
    program = generate(seed)
    if backend == "gloo":
        import gloo_job

        gloo_job.run(program, folder / "files", only_unfinished=seed % 4 == 0)
    else:
        mpi_job.run(program, folder / "files", args.collscope, backend, args.folder / f"mpi_rank.{backend}")
    (folder / "truth.json").write_text(json.dumps({"fault": program.fault, "rank": program.faulty}))


def score(folder: Path, collscope: Path) -> tuple[str, str]:
    """A job's fault, and what came of its diagnosis."""
    truth = json.loads((folder / "truth.json").read_text())
    analysis = subprocess.run([collscope, "analyze", folder / "files", "--json"], capture_output=True, check=False)
    answer = json.loads(analysis.stdout or '{"verdict": "none", "culprits": [], "suspects": []}')
    if set(answer["culprits"]) - {truth["rank"]}:
        print(f"{folder}: {answer['verdict']} {answer['culprits']}, but the fault is {truth}")
        return truth["fault"], "innocent blamed"
    return truth["fault"], OUTCOMES[0 if answer["culprits"] else 1 if truth["rank"] in answer["suspects"] else 2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collscope", type=Path, help="the binary, with its libraries beside it")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--jobs", type=int, default=100, help="for each backend")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=3, help="how many MPI jobs run side by side")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    args.folder, args.collscope = args.folder.resolve(), args.collscope.resolve()

    tally: Counter[tuple[str, str, str]] = Counter()
    for backend in args.backends:
        first = args.first_seed + BACKENDS.index(backend) * 100_000
        seeds = range(first, first + args.jobs)
        if backend == "gloo":
            # Ranks are forked from this process, so it must have no other thread.
            for seed in seeds:
                record(backend, seed, args)
        else:
            mpi_job.build(backend, args.folder)
            with ThreadPoolExecutor(args.at_once) as pool:
                for done in [pool.submit(record, backend, seed, args) for seed in seeds]:
                    done.result()
        tally.update((backend, *score(args.folder / f"{backend}-{seed}", args.collscope)) for seed in seeds)

    print(f"{'':16}" + "".join(f"{outcome:>17}" for outcome in OUTCOMES))
    for backend, fault in sorted({key[:2] for key in tally}):
        print(f"{backend:9}{fault:7}" + "".join(f"{tally[backend, fault, outcome]:17}" for outcome in OUTCOMES))
    totals = [sum(count for key, count in tally.items() if key[2] == outcome) for outcome in OUTCOMES]
    print(f"{'all':16}" + "".join(f"{total:17}" for total in totals))
    return int(totals[-1] > 0)


if __name__ == "__main__":
    sys.exit(main())
