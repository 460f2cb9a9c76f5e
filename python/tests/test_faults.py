"""torchrun jobs whose last rank does something wrong."""

import os

# Longer than the ranks take to meet on a busy machine.
TIMEOUT = os.environ.get("HANG_TIMEOUT_S", "8")


def hang(job, ranks, *arguments):
    flags = ["--timeout", f"{TIMEOUT}s", "--abort-on-hang"]
    job.command(*job.profiled(*job.torchrun(ranks, "train.py", *arguments), flags=flags), status=1)
    return job.analyze()


def fail(job, *arguments, **env):
    job.command(*job.profiled(*job.torchrun(2, "train.py", *arguments)), status=1, **env)
    return job.analyze()


def without_the_console(job):
    for log in job.records.glob("console*"):
        log.unlink()
    return job.analyze()


def places(answer):
    """Each stack that has code of the user's, as its ranks, its role and its innermost line."""
    firsts = [(group, group["frames"][0]) for group in answer["stacks"]]
    return [
        (g["ranks"], g["role"], f"{at['file']}:{at['line']}")
        for g, at in firsts
        if not at["library"]
    ]


def test_a_loader_that_blocks(job):
    answer = hang(job, 3, "ddp", "loader")
    assert "missing_rank: rank 2" in job.printed and answer["culprits"] == [2]
    assert places(answer) == [
        ([2], "main", job.place("train.py", "next batch")),
        ([2], "worker", job.place("train.py", "loader")),
        ([0, 1], "main", job.place("train.py", "backward")),
    ]
    assert (
        f"a worker process of rank 2 is in read_shard, {job.place('train.py', 'loader')}"
        in job.printed
    )
    assert "next: find what keeps rank 2 in read_shard" in job.printed
    job.command("collscope", "report", job.records, "--html", "page.html")
    assert (
        "<summary>a worker process of rank 2 is in read_shard"
        in (job.folder / "page.html").read_text()
    )


def test_spinning_in_c_with_the_gil(job):
    answer = hang(job, 2, "fsdp", "gil")
    assert answer["culprits"] == [1]
    assert places(answer) == [
        ([1], "main", job.place("train.py", "gil")),
        ([0], "main", job.place("train.py", "forward")),
    ]
    assert any(
        "pthread_spin_lock" in (frame["function"] or "") for frame in answer["stacks"][0]["frames"]
    )


def test_stacks_come_before_pytorchs_own_timeout(job):
    answer = fail(job, "pipeline", "sleep", GLOO_S=str(2 * int(TIMEOUT)))
    assert (answer["verdict"], answer["culprits"]) == ("missing_rank", [1])
    assert places(answer)[0] == ([1], "main", job.place("train.py", "sleep"))


def test_an_exception(job):
    for answer in fail(job, "pipeline", "raise"), without_the_console(job):
        assert (answer["verdict"], answer["culprits"], answer["cause"]["kind"]) == (
            "dead_rank",
            [1],
            "exception",
        )
        assert any(
            "ValueError: shard 7 is empty" in line["text"] for line in answer["cause"]["evidence"]
        )
    assert job.place("train.py", "raise") in job.command(
        "collscope", "analyze", job.records, status=1
    )


def test_a_kill(job):
    answer = fail(job, "ddp", "kill")
    assert (answer["verdict"], answer["culprits"], answer["cause"]["kind"]) == (
        "dead_rank",
        [1],
        "signal",
    )


def test_a_segmentation_fault(job):
    fail(job, "ddp", "segv")
    assert "SIGSEGV" in job.printed
    answer = without_the_console(job)
    assert (answer["verdict"], answer["culprits"], answer["cause"]["kind"]) == (
        "dead_rank",
        [1],
        "signal",
    )
    assert places(answer)[0] == ([1], "main", job.place("train.py", "segv"))


def test_an_extra_call(job):
    answer = hang(job, 3, "ddp", "extra")
    assert (answer["verdict"], answer["culprits"]) == ("mismatch", [2])
    assert job.place("train.py", "extra") in job.printed
