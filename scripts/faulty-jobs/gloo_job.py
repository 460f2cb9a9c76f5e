"""Runs a program on PyTorch's gloo backend, with ranks forked from this process, and saves the dumps."""

import mmap
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from programs import Call, Program

# Each rank has three bytes of shared memory, and one more tells all to dump.
CALLS, CONNECTED, DUMPED = range(3)


def issue(call: Call, group: Any, ranks: list[int], pending: list[Any]) -> None:
    """Makes one call."""
    data, peer = torch.ones(call.count), ranks[call.peer]
    match call.op:
        case "allreduce":
            dist.all_reduce(data, group=group)
        case "iallreduce":
            pending.append(dist.all_reduce(data, group=group, async_op=True))
        case "allgather":
            dist.all_gather([torch.ones(call.count) for _ in ranks], data, group=group)
        case "alltoall":
            dist.all_to_all_single(torch.ones(call.count), data, group=group)
        case "broadcast":
            dist.broadcast(data, peer, group=group)
        case "reduce":
            dist.reduce(data, peer, group=group)
        case "barrier":
            dist.barrier(group=group)
        case "send" | "recv":
            getattr(dist, call.op)(data, peer, group=group)
        case "isend" | "irecv":
            pending.append(getattr(dist, call.op)(data, peer, group=group))
        case "waitall":
            while pending:
                pending.pop(0).wait()
        case "stop":
            threading.Event().wait()
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)


def rank_main(program: Program, rank: int, folder: Path, shared: mmap.mmap, only_unfinished: bool) -> None:
    """The life of one rank. Like a job with a watchdog, it dumps on request and as it exits."""

    def dump() -> None:
        trace = torch._C._distributed_c10d._dump_fr_trace(True, False, only_unfinished)
        (folder / f"trace_{rank}").write_bytes(trace)
        shared[3 * rank + DUMPED] = 1

    def dump_on_request() -> None:
        while not shared[-1]:
            time.sleep(0.1)
        dump()

    os.environ.update(TORCH_FR_BUFFER_SIZE=str(program.ring), GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    store = f"file://{folder.resolve()}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=len(program.calls))
    groups = [None] + [dist.new_group(ranks) for ranks in program.groups[1:]]
    threading.Thread(target=dump_on_request, daemon=True).start()
    shared[3 * rank + CONNECTED] = 1
    while not all(shared[CONNECTED:-1:3]):
        time.sleep(0.02)
    pending: list[Any] = []
    try:
        for nth, call in enumerate(program.calls[rank]):
            shared[3 * rank + CALLS] = nth % 256
            if call.op == "exit":
                return dump()
            issue(call, groups[call.group], program.groups[call.group], pending)
    except RuntimeError:
        # A peer has gone. Exiting passes the error on to the other ranks.
        return dump()
    threading.Event().wait()


def is_asleep(pid: int) -> bool:
    """Whether no thread of a process wants to run."""
    try:
        stats = [task.joinpath("stat").read_text() for task in Path(f"/proc/{pid}/task").iterdir()]
    except OSError:
        return False
    return all(stat.rsplit(") ", 1)[1][0] in "SZ" for stat in stats)


def run(program: Program, folder: Path, only_unfinished: bool) -> None:
    """Runs the job until nothing moves any more."""
    world = len(program.calls)
    shared, pids = mmap.mmap(-1, 3 * world + 1), []
    for rank in range(world):
        if pid := os.fork():
            pids.append(pid)
            continue
        try:
            rank_main(program, rank, folder, shared, only_unfinished)
        finally:
            os._exit(0)
    try:
        deadline, still, before = time.monotonic() + 120, 0, b""
        while still < 4:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{folder} never came to rest")
            time.sleep(0.1)
            now = shared[:]
            still = 0 if now != before or not all(now[CONNECTED:-1:3]) else still + all(map(is_asleep, pids))
            before = now
        shared[-1] = 1
        for rank, pid in enumerate(pids):
            has_ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while not shared[3 * rank + DUMPED] and not os.waitid(os.P_PID, pid, has_ended):
                time.sleep(0.05)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
        (folder / "store").unlink(missing_ok=True)
