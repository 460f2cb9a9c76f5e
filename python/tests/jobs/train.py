"""A small training job that knows nothing of collscope: train.py ddp|fsdp|pipeline [FAULT].

The last rank commits the fault in step 2. A comment names each line that a test looks for.
"""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

STEPS, BATCH, WIDTH = 4, 8, 16
STYLE, FAULT = [*sys.argv[1:], ""][:2]


def is_due(fault, step):
    return (FAULT, step, int(os.environ["RANK"]) + 1) == (fault, 2, int(os.environ["WORLD_SIZE"]))


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * BATCH

    def __getitem__(self, index):
        return read_shard(index)


def read_shard(index):
    if is_due("loader", index // BATCH):
        os.read(os.pipe()[0], 1)  # line: loader
    return torch.full([WIDTH], index / 100)


def misbehave(step):
    if is_due("gil", step):
        mutex = ctypes.create_string_buffer(64)
        ctypes.PyDLL(None).pthread_spin_init(mutex, 0)
        ctypes.PyDLL(None).pthread_spin_lock(mutex)
        ctypes.PyDLL(None).pthread_spin_lock(mutex)  # line: gil
    if is_due("sleep", step):
        time.sleep(600)  # line: sleep
    if is_due("raise", step):
        raise ValueError("shard 7 is empty")  # line: raise
    if is_due("kill", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if is_due("segv", step):
        ctypes.string_at(8)  # line: segv
    if is_due("extra", step):
        dist.barrier()  # line: extra


def data_parallel(model):
    if STYLE == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))

    def run(batch):
        loss = model(batch).square().mean()  # line: forward
        loss.backward()  # line: backward

    return model, run


def pipeline(model):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, size = dist.get_rank(), dist.get_world_size()
    stage = PipelineStage(model, rank, size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)

    def run(batch):
        schedule.step(*[batch][rank:], target=batch)  # line: schedule

    return model, run


def main():
    # It takes seconds, which would otherwise be a wait in the first collective.
    __import__("torch._dynamo")
    dist.init_process_group(
        "gloo", timeout=timedelta(seconds=float(os.environ.get("GLOO_S", "300")))
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    model, run = pipeline(model) if STYLE == "pipeline" else data_parallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(Shards(), BATCH, num_workers=int(FAULT == "loader"))
    for step, batch in enumerate(loader):  # line: next batch
        misbehave(step)
        run(batch)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
