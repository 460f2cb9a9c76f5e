#!/usr/bin/env python3
"""Runs PyTorch jobs on real NCCL under the plugin, and checks what collscope makes of each.

    nccl_torch.py FOLDER_WITH_COLLSCOPE OUT [JOB]...

Each job first does what a release of NCCL is known to miscount, then idles for longer than the
timeout, and then ends well or hangs. With fewer GPUs than ranks, the ranks share one and pose as
separate hosts, which NCCL connects through sockets. Exits with 1 if an answer is wrong.
"""

from __future__ import annotations

import ctypes
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

RANKS, ODD_ONE = 3, 2
TIMEOUT_S, LIMIT_S = 6, 60
FORK = multiprocessing.get_context("fork")


def tensor() -> Any:
    return torch.ones(RANKS * 65536, device="cuda")


def allreduce() -> None:
    dist.all_reduce(tensor())


def all_to_all() -> None:
    dist.all_to_all_single(tensor(), tensor())


def ring_shift() -> None:
    rank = dist.get_rank()
    send = dist.P2POp(dist.isend, tensor(), (rank + 1) % RANKS)
    receive = dist.P2POp(dist.irecv, tensor(), (rank - 1) % RANKS)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


def ddp() -> None:
    """DDP broadcasts its parameters at the start, and its buffers at each step."""
    layers = torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.PReLU(64))
    model = torch.nn.parallel.DistributedDataParallel(layers.cuda())
    for _ in range(3):
        model(torch.randn(8, 64, device="cuda")).sum().backward()


def graph() -> None:
    """Replays with an eager call between them, as an inference server makes."""
    data, captured = tensor(), torch.cuda.CUDAGraph()
    allreduce()
    torch.cuda.synchronize()
    with torch.cuda.graph(captured, capture_error_mode="thread_local"):
        dist.all_reduce(data)
    for _ in range(3):
        captured.replay()
        torch.cuda.synchronize()
        allreduce()
        torch.cuda.synchronize()


@dataclass
class Job:
    """What all ranks do first, and what becomes of the last call."""

    first: list[Callable[[], None]]
    last: Callable[[], None]
    # "well"; "missing": one rank never makes it; "stuck": one rank's GPU never gets to it.
    ending: str
    # Before NCCL 2.31 the plugin cannot tell whether the last call ended.
    miscounted: bool = False


JOBS = {
    "healthy": Job([ddp, ring_shift], allreduce, "well"),
    "all-healthy": Job([ddp, graph, all_to_all], allreduce, "well", miscounted=True),
    "broadcast-stuck": Job([ddp], allreduce, "stuck"),
    "graph-stuck": Job([graph], allreduce, "stuck", miscounted=True),
    "all-to-all-stuck": Job([all_to_all] * 3, allreduce, "stuck", miscounted=True),
    "all-to-all-missing": Job([all_to_all], all_to_all, "missing"),
    "ring-missing": Job([ring_shift], ring_shift, "missing"),
    "connect-missing": Job([], allreduce, "missing"),
}


def play(job: Job, rank: int, folder: Path, idle: Barrier) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), COLLSCOPE_DIR=str(folder / "records"))
    log = os.open(folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    device = torch.device("cuda", rank if torch.cuda.device_count() >= RANKS else 0)
    if torch.cuda.device_count() < RANKS:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_MAX_CTAS="2")
    torch.cuda.set_device(device)
    store = f"file://{folder}/store"
    dist.init_process_group("nccl", store, rank=rank, world_size=RANKS, device_id=device)
    # Loading a kernel waits for those that run, and must not make a rank late for an op.
    tensor()
    torch.cuda._sleep(1)
    for call in job.first:
        call()
    torch.cuda.synchronize()
    time.sleep(TIMEOUT_S + 0.5 if job.ending == "well" else 0)
    idle.wait(LIMIT_S)
    if rank == ODD_ONE and job.ending == "missing":
        time.sleep(LIMIT_S)
    if rank == ODD_ONE and job.ending == "stuck":
        torch.cuda._sleep(LIMIT_S * 10**9)
    job.last()
    torch.cuda.synchronize()
    if job.ending != "well":
        time.sleep(LIMIT_S)
    dist.destroy_process_group()


def run(job: Job, folder: Path) -> list[int | None]:
    """Plays a job to its end, or until it has hung for longer than the timeout."""
    idle = FORK.Barrier(RANKS + 1)
    ranks: list[BaseProcess] = [
        FORK.Process(target=play, args=(job, rank, folder, idle)) for rank in range(RANKS)
    ]
    try:
        for process in ranks:
            process.start()
        idle.wait(LIMIT_S)
        deadline = time.monotonic() + (20 if job.ending == "well" else TIMEOUT_S + 1.5)
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()
            process.join()


def check(name: str, collscope: Path, folder: Path, release: int) -> None:
    job, records = JOBS[name], folder / "records"
    folder.mkdir(parents=True)
    exit_codes = run(job, folder)

    def ask(*arguments: str) -> str:
        command = [str(collscope), *arguments, str(records)]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    found = json.loads(ask("analyze", "--json"))
    blind = release < (23100 if job.miscounted else 22800)
    print(f"== {name}\n{ask('analyze')}", flush=True)
    timed_out = any("timed out" in log.read_text() for log in folder.glob("*.log"))
    if job.ending == "missing":
        assert found["verdict"] in ("missing_rank", "dead_rank"), "the rank is not missed"
        assert found["culprits"] == [ODD_ONE], "the wrong ranks are blamed"
    elif blind:
        assert found["verdict"] == "inconclusive", "it cannot know"
    elif job.ending == "stuck":
        assert found["verdict"] == "all_stuck", "the hang is not seen"
        assert set(found["culprits"]) <= {ODD_ONE}, "the wrong ranks are blamed"
    else:
        # Ranks that take turns on one GPU may well look like stragglers.
        assert found["verdict"] in ("healthy", "straggler"), "a fault is seen"
        report = json.loads(ask("report", "--json"))
        assert report["dropped"] == 0 and report["total_us"], "ops are not timed"
        assert any(row["op"] == "broadcast" and row["p50_us"] for row in report["rows"])
    if job.ending == "well":
        assert exit_codes == [0] * RANKS, f"the ranks ended with {exit_codes}"
        assert not timed_out, "a healthy job timed out"
    else:
        assert timed_out or blind or (job.last is all_to_all and release < 23100), "no timeout"


def main() -> int:
    tools, out = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
    version = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    print(f"PyTorch {torch.__version__}, NCCL {version.value}", flush=True)
    os.environ.update(
        NCCL_PROFILER_PLUGIN=str(tools / "libnccl_profiler_collscope.so"),
        COLLSCOPE_TIMEOUT=f"{TIMEOUT_S}s",
        COLLSCOPE_NETWORK_EVENTS="true",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_RAS_ENABLE="0",
    )
    names, wrong = sys.argv[3:] or list(JOBS), []
    for batch in (names[at : at + 4] for at in range(0, len(names), 4)):
        checks = {
            name: FORK.Process(
                target=check, args=(name, tools / "collscope", out / name, version.value)
            )
            for name in batch
        }
        for process in checks.values():
            process.start()
        for name, process in checks.items():
            process.join()
            wrong += [name] if process.exitcode else []
    print(f"wrong: {', '.join(wrong)}" if wrong else f"all {len(names)} jobs are right")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
