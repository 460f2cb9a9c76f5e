#!/usr/bin/env python3
"""What attaching adds to an op and to a DDP step, beside what PyTorch's Flight Recorder adds.

Run it with a Python that has PyTorch and collscope. Each way is a one-rank gloo job in a process of
its own. They take turns on one core, and the cost is the processor time of all their threads. Two
processes differ by more than attaching adds to a long step, so that is also measured within one.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

torch: Any = importlib.import_module("torch")
WAYS = ("neither", "Flight Recorder", "collscope")
BUCKETS = 4
LONG_STEP_S = 0.030


def ddp_step(rows: int) -> Callable[[], None]:
    width = 8 if rows == 1 else 256
    model = torch.nn.Sequential(
        *(torch.nn.Linear(width, width, bias=False) for _ in range(BUCKETS))
    )
    model = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=width * width * 4 / 2**20
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.0), torch.ones(rows, width)

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def switched(case: Callable[[], object], rounds: int) -> list[float]:
    """The microseconds that collscope's hooks add to a case, when they are put on and off by turns."""
    hooks, groups = map(
        importlib.import_module, ["collscope._torch.hooks", "collscope._torch.groups"]
    )
    native = importlib.import_module("collscope._session").native
    c10d, world = torch.distributed.distributed_c10d, torch.distributed.group.WORLD

    def cost(is_on: bool) -> float:
        hooks.remove(world)
        if is_on:
            hooks.add(native, c10d, world, groups.by_id[id(world)])
        start = time.process_time_ns()
        case()
        return (time.process_time_ns() - start) / 1000

    return [(cost(True) - cost(False) - cost(False) + cost(True)) / 2 for _ in range(rounds)]


def serve(way: str, folder: str, rows: int, rounds: int, parent: Connection) -> None:
    os.environ["TORCH_FR_BUFFER_SIZE"] = "2000" if way == "Flight Recorder" else "0"
    os.environ.update(COLLSCOPE_DIR=folder, GLOO_SOCKET_IFNAME="lo")
    if way == "collscope":
        importlib.import_module("collscope").attach()
    dist, tensor = torch.distributed, torch.ones(4)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    cases: dict[str, tuple[Callable[[], object], int]] = {
        "all_reduce": (lambda: dist.all_reduce(tensor), 200),
        "async all_reduce and wait": (lambda: dist.all_reduce(tensor, async_op=True).wait(), 200),
        f"tiny DDP step, {BUCKETS} buckets": (ddp_step(1), 10),
        f"30 ms DDP step, {BUCKETS} buckets": (ddp_step(rows), 1),
    }
    if way == "collscope":
        dist.barrier()
        assert importlib.import_module("collscope").status()["records"] > 0
    parent.send(list(cases))
    while name := parent.recv():
        case, calls = cases[name]
        start = time.process_time_ns()
        for _ in range(calls):
            case()
        parent.send((time.process_time_ns() - start) / calls / 1000)
    if way == "collscope" and hasattr(dist.ProcessGroup, "register_pre_hook"):
        low, middle, high = statistics.quantiles(switched(case, 5 * rounds))
        print(f"the last, in one process: collscope {middle:+.1f} ({low:+.1f} to {high:+.1f})")


def rows_for_long_step() -> int:
    batch, weights, times = torch.ones(1024, 256), torch.ones(256, 256), []
    for _ in range(10):
        start = time.process_time()
        batch @ weights
        times.append(time.process_time() - start)
    # Each layer takes three such products, but the first needs no gradient for its input.
    return int(1024 * LONG_STEP_S / (min(times) * (3 * BUCKETS - 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")
    rows, context = rows_for_long_step(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes, jobs = [], []
        for way in WAYS:
            near, far = context.Pipe()
            arguments = (way, folder, rows, rounds, far)
            jobs.append(context.Process(target=serve, args=arguments, daemon=True))
            jobs[-1].start()
            far.close()
            pipes.append(near)
        print(f"PyTorch {torch.__version__}; us, as the median (and quartiles) of {rounds} rounds")
        names, *_ = [near.recv() for near in pipes]
        for name in names:
            costs: list[list[float]] = [[] for _ in WAYS]
            for _ in range(rounds + 3):
                for own, near in zip(costs, pipes):
                    near.send(name)
                    own.append(near.recv())
            line = f"{name:<28}{statistics.median(costs[0][3:]):9.1f}"
            for way, own in zip(WAYS[1:], costs[1:]):
                low, middle, high = statistics.quantiles([a - b for a, b in zip(own, costs[0])][3:])
                line += f"   {way} {middle:+.1f} ({low:+.1f} to {high:+.1f})"
            print(line, flush=True)
        for job, near in zip(jobs, pipes):
            near.send("")
            job.join()


if __name__ == "__main__":
    main()
