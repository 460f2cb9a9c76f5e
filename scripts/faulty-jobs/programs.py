"""Random programs of collectives and transfers, each with a fault on one rank."""

import random
from dataclasses import dataclass, replace

COLLECTIVES = ["allreduce", "allreduce", "allgather", "alltoall", "broadcast", "reduce", "barrier"]
FAULTS = ["stop", "stop", "exit", "kill", "size", "op", "skip", "extra", "swap"]


@dataclass(frozen=True)
class Call:
    """One call of one rank. `peer` is a root or a peer, as a place in the group."""

    op: str
    group: int = 0
    count: int = 0
    peer: int = 0


@dataclass
class Program:
    """The global ranks of each group, and each rank's calls."""

    groups: list[list[int]]
    calls: list[list[Call]]
    fault: str
    faulty: int
    ring: int


def pattern(name: str, group: int, size: int, count: int, root: int) -> list[list[Call]]:
    """The calls of each place in a group for one step of the program."""
    if name == "pipeline":
        return [
            [Call("recv", group, count, at - 1)] * (at > 0) + [Call("send", group, count, at + 1)] * (at + 1 < size)
            for at in range(size)
        ]
    if name == "halo":
        return [
            [Call(op, group, count, peer) for op in ("irecv", "isend") for peer in (at - 1, at + 1) if 0 <= peer < size]
            + [Call("waitall")]
            for at in range(size)
        ]
    if name == "overlapped":
        return [[Call("iallreduce", group, count), Call("iallreduce", group, 2 * count), Call("waitall")]] * size
    return [[Call(name, group, count, root)]] * size


def generate(seed: int) -> Program:
    """A training-like loop over a grid of ranks, in which one rank goes wrong."""
    rng = random.Random(seed)
    rows, columns = rng.choice([(1, 3), (1, 4), (2, 2), (2, 2), (2, 3)])
    world = rows * columns
    groups = [list(range(world))]
    if rows > 1:
        groups += [list(range(row * columns, (row + 1) * columns)) for row in range(rows)]
        groups += [list(range(column, world, columns)) for column in range(columns)]
    layers = [[0], list(range(1, rows + 1)), list(range(rows + 1, len(groups)))] if rows > 1 else [[0]]
    names = COLLECTIVES + ["overlapped"] + ["pipeline", "halo"] * rng.choice([0, 1, 2])
    same_size = rng.random() < 0.3
    # Large messages are not buffered, so MPI's sends wait for their receives.
    unit = rng.choice([12, 12, 24_000])
    steps = [
        (rng.choice(layers), rng.choice(names), unit * (1 if same_size else nth + 1), rng.randrange(2))
        for nth in range(rng.randint(2, 5))
    ]
    calls: list[list[Call]] = [[] for _ in range(world)]
    for layer, name, count, root in steps * rng.randint(3, 5) + [([0], "barrier", 0, 0)]:
        for group in layer:
            for rank, own in zip(groups[group], pattern(name, group, len(groups[group]), count, root)):
                calls[rank] += own
    faulty = rng.randrange(world)
    fault = inject(calls[faulty], rng)
    return Program(groups, calls, fault, faulty, rng.choice([4, 8, 32, 256, 256]))


def inject(calls: list[Call], rng: random.Random) -> str:
    """Puts a fault into the calls, and names it."""
    while True:
        fault, at = rng.choice(FAULTS), rng.randrange(len(calls) // 3, len(calls) - 1)
        call = calls[at]
        if fault in ("stop", "exit", "kill"):
            calls[at:] = [Call(fault)]
        elif fault == "size" and call.op in ("allreduce", "allgather", "broadcast", "reduce"):
            calls[at] = replace(call, count=call.count // 2)
        elif fault == "op" and call.op in COLLECTIVES:
            calls[at] = replace(call, op="allreduce" if call.op == "barrier" else "barrier")
        elif fault == "skip" and call.op != "waitall":
            del calls[at]
        elif fault == "extra" and call.op in COLLECTIVES:
            calls.insert(at, Call("barrier", call.group))
        elif fault == "swap" and {call.op, calls[at + 1].op} <= set(COLLECTIVES) and call != calls[at + 1]:
            calls[at : at + 2] = calls[at + 1], call
        else:
            continue
        return fault
