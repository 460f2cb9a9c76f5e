"""Calls MPI through mpi4py, which loads it with dlopen and prefers the large-count functions."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, ranks = world.rank, world.size
own, total = array("d", [rank + 0.5]), array("d", [0])
world.Allreduce(own, total)
names = world.allgather("r" * rank)  # An allgather of the sizes, and one of the pickles.
pieces = world.gather(rank, root=1)  # Likewise two gathers.
word = world.bcast("word" if rank == 0 else None)  # Two broadcasts.
request = world.isend(rank, (rank + 1) % ranks, tag=3)
left = world.recv(source=MPI.ANY_SOURCE, tag=3)
request.wait()
counts, gathered = list(range(1, ranks + 1)), array("i", [0] * (ranks * (ranks + 1) // 2))
world.Iallgatherv(array("i", [rank] * (rank + 1)), [gathered, counts]).Wait()
ring = world.Create_cart([ranks], periods=[False])
neighbours = ring.neighbor_allgather(rank)
ring.Free()
if rank == 1:
    print("result", total, names, pieces, word, left, gathered, neighbours)
    each = {"allreduce": 1, "allgather": 3, "gather": 2, "broadcast": 2, "send": 1, "recv": 1}
    for op, ops in each.items():
        print("count", op, ops * ranks)
