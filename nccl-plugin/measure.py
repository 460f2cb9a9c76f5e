#!/usr/bin/env python3
"""Measures the NCCL plugin under the stand-in host, against a plugin that does nothing.

    cargo build --release && nccl-plugin/measure.py

Prints cost, memory, dropped samples, the accuracy of durations and the time that finalize takes,
each beside its target. Exits with 1 if one is missed. Use an idle machine.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CRATE = Path(__file__).resolve().parent
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", CRATE.parent / "target")) / "release"
PLUGIN = RELEASE / "libnccl_profiler_collscope.so"
COLLSCOPE = RELEASE / "collscope"


class Bench:
    """The host and the null plugins, built in a scratch folder."""

    def __init__(self, scratch: Path) -> None:
        self.host, self.null, self.out = scratch / "host", scratch / "null.so", scratch / "out"
        self.null_same, self.null_network = scratch / "same.so", scratch / "network.so"
        self.missed = False
        for output, arguments in (
            (self.host, "-pthread plugin_host.c model.c scenarios.c network.c -ldl"),
            (self.null, "-shared -fPIC null_plugin.c"),
            # The plugin also follows Group and GroupApi, and so gets four more calls an op.
            (self.null_same, "-shared -fPIC -DFOLLOWED=0x143 null_plugin.c"),
            (self.null_network, "-shared -fPIC -DASKED=0x5a null_plugin.c"),
        ):
            command = [os.environ.get("CC", "cc"), "-O2", *arguments.split(), "-o", str(output)]
            subprocess.run(command, cwd=CRATE / "tests/host", check=True)

    def run(self, arguments: str, plugin: Path = PLUGIN, **settings: object) -> dict[str, str]:
        """Runs one process into an empty folder, and gives the values that it printed."""
        shutil.rmtree(self.out, ignore_errors=True)
        env = {f"COLLSCOPE_{k.upper()}": str(v) for k, v in {**settings, "dir": self.out}.items()}
        printed = subprocess.check_output(
            [self.host, *arguments.split(), plugin], env=env, text=True
        )
        return dict(word.split("=", 1) for word in printed.split() if "=" in word)

    def report(self) -> Any:
        """`collscope report` of the last run."""
        return json.loads(subprocess.check_output([COLLSCOPE, "report", self.out, "--json"]))

    def show(self, what: str, figure: str, target: str = "", met: bool = True) -> None:
        self.missed |= not met
        outcome = f"{target}: {'met' if met else 'MISSED'}" if target else ""
        print(f"{what:<36} {figure:<52} {outcome}".rstrip(), flush=True)


def cost(bench: Bench, rounds: int) -> None:
    """The plugins take turns, so that a noisy moment hits them all. Figures are medians,
    and a ratio is to the null plugin in the same round."""
    cases: dict[str, tuple[Path, dict[str, object]]] = {
        "null plugin": (bench.null, {}),
        "null, same calls": (bench.null_same, {}),
        "weight 100": (PLUGIN, {"sampling_weight": 100}),
        "weight 1": (PLUGIN, {"sampling_weight": 1}),
        "no kernel events": (PLUGIN, {"kernel_events": "false"}),
    }
    runs: dict[str, list[dict[str, str]]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, (plugin, settings) in cases.items():
            runs[name].append(bench.run("-k 1000000", plugin, **settings))

    def median(name: str, key: str) -> float:
        return statistics.median(float(run[key]) for run in runs[name])

    def ratio(name: str, key: str, floor: str = "null plugin") -> float:
        pairs = zip(runs[name], runs[floor], strict=True)
        return statistics.median(float(run[key]) / float(null[key]) for run, null in pairs)

    for name in cases:
        lap, mean = median(name, "best_lap_ns"), median(name, "ns_per_op")
        ratios = (ratio(name, "best_lap_ns"), ratio(name, "ns_per_op"))
        figure = f"best lap {lap:.0f} ns ({ratios[0]:.2f}x), mean {mean:.0f} ns ({ratios[1]:.2f}x)"
        if name == "weight 100":
            bench.show(f"cost per op, {name}", figure, "best lap at most 2.2x", ratios[0] <= 2.2)
            same = ratio(name, "best_lap_ns", "null, same calls")
            bench.show("  against the null with the same calls", f"best lap {same:.2f}x")
        else:
            bench.show(f"cost per op, {name}", figure)
    for name in ("weight 100", "weight 1"):
        peak = max(int(run["peak_rss_kib"]) for run in runs[name]) / 1024
        bench.show(f"peak RSS, {name}", f"{peak:.1f} MiB", "under 16 MiB", peak < 16)


def network(bench: Bench, rounds: int) -> None:
    """What one more step of a transfer adds: an op has four connections, of 16 or 80 steps."""

    def step_ns(plugin: Path, weight: int) -> float:
        settings = {"network_events": "true", "sampling_weight": weight}
        few, many = (
            bench.run(f"-k 8192 -x {steps} -b 8388608", plugin, **settings) for steps in (16, 80)
        )
        return (float(many["best_lap_ns"]) - float(few["best_lap_ns"])) / (4 * 64)

    cases = [(bench.null_network, 0), (PLUGIN, 0), (PLUGIN, 1)]
    runs = [[step_ns(*case) for case in cases] for _ in range(rounds)]
    for index, name in enumerate(("null plugin", "not sampled", "sampled")):
        ratio = statistics.median(run[index] / run[0] for run in runs)
        figure = f"{statistics.median(run[index] for run in runs):.1f} ns ({ratio:.2f}x)"
        target = "at most 1.5x" if index == 1 else ""
        bench.show(f"cost per network step, {name}", figure, target, index != 1 or ratio <= 1.5)


def churn(bench: Bench) -> None:
    for mode in ("mapped", "snapshot"):
        run = bench.run("-S reload -k 400 -x 2500", record_mode=mode)
        peak = int(run["peak_rss_kib"]) / 1024
        bench.show(f"400 communicators, {mode}", f"{peak:.1f} MiB", "under 16 MiB", peak < 16)


def drops(bench: Bench) -> None:
    # 100 ops, then a pause that leaves them a millisecond in all.
    bench.run("-k 300000 -t -q 100 -p 800", sampling_weight=1)
    paced = bench.report()
    figure = f"{paced['dropped']} of {paced['samples']} samples"
    kept_all = (paced["samples"], paced["dropped"]) == (300_000, 0)
    bench.show("dropped at 100,000 ops a second", figure, "none", kept_all)
    bench.run("-k 2000000", sampling_weight=1)
    burst = bench.report()
    figure = f"{burst['dropped']} of {burst['samples']} samples"
    bench.show("dropped in an unpaced burst", figure, "all counted", burst["samples"] == 2_000_000)


def accuracy(bench: Bench) -> None:
    worst = 0.0
    for duration_ns in (1_234, 17_777, 100_000, 3_333_333, 2_100_000_000):
        bench.run(f"-k 1000 -d {duration_ns}")
        (row,) = bench.report()["rows"]
        errors = (abs(row[key] * 1000 / duration_ns - 1) for key in ("p50_us", "p99_us", "max_us"))
        worst = max(worst, *errors)
    bench.show("error of durations, 1 us to 2 s", f"{worst:.2%}", "within 1%", worst <= 0.01)


def finalize(bench: Bench, rounds: int) -> None:
    for mode in ("mapped", "snapshot"):
        runs = (bench.run("-s 99999", record_mode=mode) for _ in range(rounds))
        slowest = max(float(run["finalize_ms"]) for run in runs)
        bench.show(
            f"slowest finalize, {mode}", f"{slowest:.1f} ms", "within 100 ms", slowest <= 100
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=51, help="runs of each case (default 51)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    for path in (PLUGIN, COLLSCOPE):
        if not path.exists():
            parser.error(f"{path} is missing: run cargo build --release")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        cost(bench, rounds)
        network(bench, rounds)
        churn(bench)
        drops(bench)
        accuracy(bench)
        finalize(bench, rounds)
    return int(bench.missed)


if __name__ == "__main__":
    sys.exit(main())
