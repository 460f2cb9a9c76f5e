#!/usr/bin/env python3
"""Time `collscope analyze` against PyTorch's `torchfrtrace` on the same generated dumps.

One rank skips the last op, and both tools must name it. collscope is then timed on ten times the
ranks. torchfrtrace comes with `pip install torch tabulate numpy`, and takes about half a minute.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

OPS = ["all_reduce", "_all_gather_base", "_reduce_scatter_base", "all_reduce", "all_reduce"]


class Pickler:
    """Writes as PyTorch's own pickler does: protocol 2, with only strings memoised."""

    def __init__(self) -> None:
        self.memo: dict[str, bytes] = {}

    def pairs(self, **items: object) -> bytes:
        return b"".join([self.value(key) + self.value(item) for key, item in items.items()])

    def string(self, text: str) -> bytes:
        if text in self.memo:
            return self.memo[text]
        slot = bytes([len(self.memo)])
        self.memo[text] = b"h" + slot
        return b"X" + struct.pack("<I", len(text)) + text.encode() + b"q" + slot

    def value(self, item: object) -> bytes:
        match item:
            case str():
                return self.string(item)
            case bool():
                return b"\x88" if item else b"\x89"
            case int() if item >= 2**31:
                return b"\x8a\x08" + struct.pack("<q", item)
            case int() if item >= 2**16:
                return b"J" + struct.pack("<i", item)
            case int():
                return b"M" + struct.pack("<H", item) if item >= 256 else b"K" + bytes([item])
            case float():
                return b"G" + struct.pack(">d", item)
            case list():
                return b"](" + b"".join(map(self.value, item)) + b"e"
            case tuple():
                return b"".join(map(self.value, item)) + b"\x86"
            case dict():
                return b"}(" + self.pairs(**item) + b"u"
        return b"N"


def dump(rank: int, ranks: int, entries: int) -> bytes:
    """One rank's dump of an NCCL job that hangs in its last op."""
    pickler = Pickler()
    issued = entries - (rank == culprit(ranks))
    encoded: dict[tuple[str, int, bool], list[bytes]] = {}
    body = []
    for index in range(issued):
        stuck = index == entries - 1
        op, count = OPS[0 if stuck else index % 5], 4096 << (index // 3 % 4)
        # From its second use on, a call's encoding holds only references, so it can be reused.
        uses = encoded.setdefault((op, count, stuck), [])
        if len(uses) < 2:
            call = pickler.pairs(
                pg_id=0,
                process_group=("0", "default_pg"),
                thread_name="python",
                thread_id="1",
                p2p_seq_id=0,
                profiling_name=f"nccl:{op}",
                input_sizes=[[count * ranks if "scatter" in op else count]],
                input_dtypes=["BFloat16"],
                output_sizes=[[count * ranks if "gather" in op else count]],
                output_dtypes=["BFloat16"],
                state="started" if stuck else "completed",
                retired=not stuck,
                timeout_ms=600_000,
                is_p2p=False,
            )
            uses.append(call if stuck else call + pickler.pairs(duration_ms=0.75))
        created = 17 * 10**17 + index * 2_000_000 + (rank * 7919 + index * 104_729) % 50_000
        numbers = pickler.pairs(
            record_id=index,
            collective_seq_id=index + 1,
            op_id=index + 1,
            time_created_ns=created,
            time_discovered_started_ns=created + 100_000,
            time_discovered_completed_ns=None if stuck else created + 900_000,
        )
        body.append(b"}(" + uses[-1] + numbers + b"u")
    status = {
        "last_enqueued_collective": issued,
        "last_started_collective": issued,
        "last_completed_collective": entries - 1,
    }
    rest = pickler.pairs(
        version="2.10",
        comm_lib_version="2.27.5",
        pg_config={"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(ranks)))}},
        pg_status={"0": status},
    )
    return b"\x80\x02}(X\x07\0\0\0entries](" + b"".join(body) + b"e" + rest + b"u."


def culprit(ranks: int) -> int:
    return ranks * 2 // 3


def generate(work: Path, ranks: int, entries: int) -> Path:
    """The folder of a job's dumps, which are written unless they are there already."""
    folder = work / f"{ranks}x{entries}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for rank in range(ranks):
            (partial / f"comm_lib_trace_rank_{rank}").write_bytes(dump(rank, ranks, entries))
        partial.rename(folder)
    return folder


@dataclass
class Run:
    seconds: float
    megabytes: float
    output: str


def run(command: list[str]) -> Run:
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    return Run(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, output)


def time_collscope(binary: str, folder: Path, ranks: int, repeats: int) -> Run:
    """The median time and the peak memory, after a run that warms the page cache."""
    runs = [run([binary, "analyze", str(folder), "--json"]) for _ in range(repeats + 1)][1:]
    if json.loads(runs[0].output)["culprits"] != [culprit(ranks)]:
        sys.exit(f"collscope did not name rank {culprit(ranks)}:\n{runs[0].output[:1000]}")
    seconds = statistics.median(one.seconds for one in runs)
    return Run(seconds, max(one.megabytes for one in runs), "")


def time_torchfrtrace(binary: str, folder: Path, ranks: int, mode: str) -> Run | None:
    saved = folder.with_suffix(".torchfrtrace.json")
    if mode == "skip":
        return None
    if mode == "reuse" and saved.exists():
        return Run(**json.loads(saved.read_text()))
    if not shutil.which(binary):
        sys.exit(f"{binary} was not found: install it, name it with --torchfrtrace, or --peer skip")
    result = run([binary, str(folder)])
    if not re.search(
        rf"ulprit[^\n]*\b{culprit(ranks)}\b|ranks: \{{{culprit(ranks)}\}}", result.output
    ):
        print(f"torchfrtrace did not name rank {culprit(ranks)}:\n{result.output[-1000:]}")
    saved.write_text(json.dumps(vars(result)))
    return result


def show(tool: str, ranks: int, result: Run) -> None:
    print(f"{tool:<13}{ranks:>6} ranks {result.seconds:>8.3f} s {result.megabytes:>7.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collscope", default="target/release/collscope", metavar="PATH")
    parser.add_argument("--torchfrtrace", default="torchfrtrace", metavar="PATH")
    parser.add_argument(
        "--peer",
        choices=["run", "reuse", "skip"],
        default="run",
        help="run torchfrtrace, reuse its last result in --work, or leave it out",
    )
    parser.add_argument("--work", type=Path, help="keep the dumps here (800 MB) for the next time")
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--entries", type=int, default=2000)
    parser.add_argument("--scale", type=int, default=10, help="1 leaves out the larger job")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if not shutil.which(args.collscope):
        sys.exit(f"{args.collscope} was not found: run `cargo build --release`")

    with tempfile.TemporaryDirectory() as scratch:
        work = args.work or Path(scratch)
        folder = generate(work, args.ranks, args.entries)
        ours = time_collscope(args.collscope, folder, args.ranks, args.repeats)
        show("collscope", args.ranks, ours)
        if peer := time_torchfrtrace(args.torchfrtrace, folder, args.ranks, args.peer):
            show("torchfrtrace", args.ranks, peer)
            print(f"collscope is {peer.seconds / ours.seconds:.0f}x as fast")
        if args.scale > 1:
            ranks = args.ranks * args.scale
            folder = generate(work, ranks, args.entries)
            large = time_collscope(args.collscope, folder, ranks, args.repeats)
            show("collscope", ranks, large)
            times, memory = large.seconds / ours.seconds, large.megabytes / ours.megabytes
            print(f"{args.scale}x the ranks: {times:.1f}x the time, {memory:.1f}x the memory")


if __name__ == "__main__":
    main()
