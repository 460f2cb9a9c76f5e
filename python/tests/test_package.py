"""The package, and how it attaches."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import collscope
import pytest

ONE_RANK = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
"""
# What a container's profile may do: ptrace and process_vm_readv fail with EPERM.
NO_PTRACE = """
import pyseccomp as seccomp
rules = seccomp.SyscallFilter(seccomp.ALLOW)
for call in "ptrace", "process_vm_readv":
    rules.add_rule(seccomp.ERRNO(1), call)
rules.load()
import os, sys
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_the_wheel_has_every_part_and_needs_no_pytorch(job):
    paths = json.loads(job.command("collscope", "paths", "--json"))
    paths = {name: path for name, path in paths.items() if not isinstance(path, int)}
    package = Path(collscope.__file__).resolve().parent
    assert all(package in Path(path).parents and Path(path).exists() for path in paths.values())
    assert (package / "py.typed").exists() and importlib.util.find_spec("torch") is None


def test_analyze_and_report_give_the_commands_json(job):
    job.command("collscope", "demo", "--steps", "5", "--timeout", "1m", "--out", job.records)
    assert collscope.analyze(job.records) == job.analyze()
    assert collscope.report(job.records) == json.loads(
        subprocess.check_output(["collscope", "report", job.records, "--json"])
    )
    with pytest.raises(collscope.Error, match="nowhere"):
        collscope.analyze(job.folder / "nowhere")


def test_another_python_loads_nothing_and_runs_its_own_sitecustomize(job):
    (job.folder / "sitecustomize.py").write_text("WHOSE = 'mine'")
    script = "import sys, sitecustomize; print(sitecustomize.WHOSE, [m for m in sys.modules if 'collscope' in m])"
    printed = job.command(*job.profiled(sys.executable, "-c", script), PYTHONPATH=str(job.folder))
    assert printed.startswith("mine []\n")


def test_the_job_does_not_inherit_pythons_ignored_signals(job):
    show = ["grep", "SigIgn", "/proc/self/status"]
    assert job.command(*job.profiled(*show)).startswith(job.command(*show))


def test_an_unknown_pytorch_gets_one_warning(job):
    script = f"import torch\ntorch.version.__version__ = '9.0.0'\nimport collscope\ncollscope.attach()\n{ONE_RANK}"
    (job.folder / "collscope").symlink_to(Path(collscope.__file__).parent)
    printed = job.command(job.python, "-c", script + "collscope.attach(); collscope.step()")
    assert printed.count("collscope:") == 1 and "9.0.0 are not recorded" in printed
    assert not list(job.folder.glob("collscope-*"))


def test_attach_and_dump_without_run_and_without_ptrace(job):
    script = f"import collscope\ncollscope.attach()\n{ONE_RANK}\ndef wait_here():\n  input('ready\\n')\nwait_here()"
    (job.folder / "collscope").symlink_to(Path(collscope.__file__).parent)
    process = job.start(
        sys.executable, "-c", NO_PTRACE, job.python, "-c", script, COLLSCOPE_DIR=str(job.records)
    )
    assert "ready\n" in iter(process.stdout.readline, "")
    job.command("collscope", "dump", job.records)
    assert job.analyze()["stacks"][0]["frames"][0]["function"] == "wait_here"
    process.communicate("\n")
    assert process.returncode == 0 and len(job.ops(0)) == 1


def test_a_launchers_sigterm_saves_the_stack_and_still_ends_the_rank(job):
    script = f"{ONE_RANK}\nimport os\ndef stuck():\n  os.kill(os.getpid(), 15)\n  input()\nstuck()"
    process = job.start(*job.profiled(job.python, "-c", script))
    assert process.wait() in (-15, 128 + 15)
    process.communicate()
    assert job.analyze()["stacks"][0]["frames"][0]["function"] == "stuck"


def test_the_nccl_plugins_op_gets_the_python_calls_names(job):
    job.command(
        sys.executable, Path(__file__).parent / "jobs/nccl.py", COLLSCOPE_DIR=str(job.records)
    )
    fields = ("library", "comm_name", "step", "tag", "call_site")
    assert [tuple(map(op.get, fields)) for op in job.ops(5)] == [
        ("nccl", "dp", 7, "eval", job.place("nccl.py", "call")),
        ("nccl", "dp", 7, None, None),
    ]
