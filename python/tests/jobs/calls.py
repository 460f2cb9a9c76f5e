"""Makes every kind of call on two ranks, each under a tag, and checks the results."""

import ctypes
import gc
import os
import sys
import time
import weakref

import collscope
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import all_reduce

dist.init_process_group("gloo")
collscope.attach()
rank = dist.get_rank()
peer = 1 - rank
pair = dist.new_group([0, 1], group_desc="pair")
alone = dist.new_group([1])


def ones(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


def expect(tensor, value):
    assert (tensor == value).all(), tensor


with collscope.tag("plain"):
    all_reduce(tensor := ones(3, torch.int64), group=pair)  # line: first
    expect(tensor, 2)
    dist.broadcast(ones(4), 1)
    dist.reduce(ones(5), 1)
    dist.all_gather([ones(6), ones(6)], ones(6))
    dist.all_gather_into_tensor(ones(14), ones(7))
    dist.reduce_scatter_tensor(ones(8), ones(16))
    dist.gather(ones(9), [ones(9), ones(9)] if rank == 0 else None)
    dist.scatter(ones(10), [ones(10), ones(10)] if rank == 0 else None)
    dist.all_to_all_single(ones(12), ones(12))
    dist.barrier()
    dist.monitored_barrier()

with collscope.tag("alone"):
    if rank == 1:
        dist.barrier(alone)

with collscope.tag("refused"):
    if rank == 0:
        try:
            dist.all_gather([ones(1)], ones(1))
        except RuntimeError:
            pass

with collscope.tag("objects"):
    dist.all_gather_object(gathered := [None, None], {"rank": rank})
    assert gathered[peer] == {"rank": peer}

with collscope.tag("transfers"):
    dist.send(ones(2), 1) if rank == 0 else dist.recv(ones(2), 0)
    dist.send(ones(3), 1) if rank == 0 else dist.recv(ones(3))
    batch = [dist.P2POp(dist.irecv, ones(4), peer), dist.P2POp(dist.isend, ones(4), peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()

with collscope.tag("functional"):
    expect(functional.all_reduce(ones(5), "sum", pair), 2)
    expect(functional.all_gather_tensor(ones(6), 0, pair), 1)
    expect(functional.reduce_scatter_tensor(ones(14), "sum", 0, pair), 2)

# Rank 0's call returns at once, and its op ends 0.3 s later.
dist.barrier()
with collscope.tag("overlapped"):
    time.sleep(0.3 * rank)
    dist.all_reduce(ones(1), async_op=True).wait()

# An op must be seen to end while its rank holds the GIL, and its tensor must not be kept.
with collscope.tag("never waited for"):
    time.sleep(0.1 * rank)
    sys.setswitchinterval(100)
    dist.all_reduce(tensor := ones(1), async_op=True)
    ctypes.PyDLL(None).usleep(600_000)
    sys.setswitchinterval(0.005)
    kept, tensor = weakref.ref(tensor), None
    dist.barrier()
    deadline = time.monotonic() + 20
    while kept() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.05)
        gc.collect()

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
other = torch.optim.SGD(model.parameters(), lr=0.1)


@torch.compile(fullgraph=True, backend="aot_eager")
def whole_graph(tensor):
    with collscope.tag("ignored while compiling"):
        return functional.all_reduce(tensor + 1, "sum", pair) * 2


@torch.compile(backend="eager")
def broken_graph(tensor):
    work = dist.all_reduce(doubled := tensor * 2, async_op=True)
    work.wait()
    return doubled + 1


for _ in range(2):
    with collscope.tag("compiled"):
        expect(whole_graph(ones(3)), 8)
        expect(broken_graph(ones(4)), 5)
    optimizer.step()
    other.step()

collscope.step(40)
collscope.step()
optimizer.step()
with collscope.tag("last"):
    dist.barrier()
if rank == 0:
    print("status:", collscope.status()["verdict"], flush=True)
if os.fork() == 0:
    os._exit(0)
os.wait()
dist.barrier()
dist.destroy_process_group()
