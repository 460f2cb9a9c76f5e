"""The jobs of job.c on PyTorch's gloo backend. Ranks are forked, so PyTorch is imported once."""

import os
import tempfile
import time
import warnings
from contextlib import ExitStack
from multiprocessing import Process
from pathlib import Path
from typing import Any

from cases import RANKS, Case

os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE="2000", OMP_NUM_THREADS="1")
import torch  # type: ignore[import-not-found,unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found,unused-ignore]

MICRO_BATCHES = 4


def work(case: Case, ms: float) -> None:
    if not case.computes:
        time.sleep(ms / 1e3)
        return
    until = time.thread_time() + ms / 1e3
    while time.thread_time() < until:
        pass


def one_step(case: Case, rank: int, delay_ms: float) -> None:
    values = torch.ones(1024)
    if case.shape == "data":
        for bucket in range(3):
            work(case, case.work_ms / 3 + (delay_ms if bucket == 1 else 0))
            dist.all_reduce(values)
    else:
        for source, target, share in ((rank - 1, rank + 1, 1 / 3), (rank + 1, rank - 1, 2 / 3)):
            for _ in range(MICRO_BATCHES):
                if 0 <= source < RANKS:
                    dist.recv(values, source)
                work(case, (case.work_ms + delay_ms) * share / MICRO_BATCHES)
                if 0 <= target < RANKS:
                    dist.send(values, target)
    dist.all_reduce(torch.ones(1))


def one_rank(case: Case, rank: int, store: str, out: Path) -> None:
    warnings.filterwarnings("ignore", "Profiler won't be using warmup")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    dist.barrier()
    with ExitStack() as stack:
        profiler: Any = None
        if case.source == "kineto":
            schedule = torch.profiler.schedule(wait=0, warmup=0, active=case.steps + 1)
            handler = torch.profiler.tensorboard_trace_handler(str(out), use_gzip=True)
            options = {"schedule": schedule, "on_trace_ready": handler, "record_shapes": True}
            profiler = stack.enter_context(torch.profiler.profile(**options))
            # The profiler takes seconds to start, and not as many on each rank. That is no step's time.
            dist.barrier()
        start = 0.0
        for step in range(case.steps):
            start = time.monotonic() if step == case.onset else start
            slow = step % RANKS if case.slow_rank < 0 else case.slow_rank
            one_step(case, rank, case.delay_ms if step >= case.onset and rank == slow else 0)
            if profiler:
                profiler.step()
        step_ms = 1e3 * (time.monotonic() - start) / (case.steps - case.onset)
    if case.source == "dumps":
        # gloo marks an op as completed a moment after the call returns.
        time.sleep(0.5)
        dump = torch._C._distributed_c10d._dump_fr_trace(True, False, False)
        (out / f"rank_{rank}").write_bytes(dump)
    if rank == 0:
        (out / "step_ms").write_text(str(step_ms))
    dist.barrier()


def run(case: Case, out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        store = f"{scratch}/store"
        ranks = [Process(target=one_rank, args=(case, rank, store, out)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
