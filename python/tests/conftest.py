"""The tests run the installed wheel's `collscope` command, from PATH, on real jobs.

TORCH_PYTHON names the Python whose PyTorch is under test. It needs no collscope of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).parent / "jobs"
PYTHON = os.environ.get("TORCH_PYTHON", sys.executable)


class Job:
    python = PYTHON

    def __init__(self, folder):
        self.folder = folder
        self.records = folder / "records"

    def start(self, *command, **env):
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **env}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(
            ["timeout", "600", *command], cwd=self.folder, env=env, text=True, **pipes
        )

    def command(self, *command, status=0, **env):
        process = self.start(*command, **env)
        self.printed, _ = process.communicate()
        assert process.returncode == status, self.printed
        return self.printed

    def profiled(self, *command, flags=()):
        return ["collscope", "run", "--out", self.records, *flags, "--", *command]

    def torchrun(self, ranks, script, *arguments):
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        launcher = [PYTHON, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={ranks}"]
        return [*launcher, JOBS / script, *arguments]

    def analyze(self):
        done = subprocess.run(
            ["collscope", "analyze", self.records, "--json"], capture_output=True, check=False
        )
        return json.loads(done.stdout)

    def ops(self, rank):
        out = self.folder / "ops.jsonl"
        subprocess.run(
            ["collscope", "export", self.records, "--format=jsonl", "--out", out], check=True
        )
        lines = map(json.loads, out.read_text().splitlines())
        return [op for op in lines if op.get("rank") == rank and "op" in op]

    @staticmethod
    def place(script, name):
        """`file:line` of the line that a comment gives this name."""
        lines = (JOBS / script).read_text().splitlines()
        (number,) = [at for at, line in enumerate(lines, 1) if line.endswith(f"# line: {name}")]
        return f"{JOBS / script}:{number}"


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)
