"""Healthy torchrun jobs: every op is recorded once, with its group, line and step."""

import json

import pytest


def test_every_call(job):
    printed = job.command(*job.profiled(*job.torchrun(2, "calls.py")))
    assert "status: running" in printed and "not recorded" not in printed
    assert job.analyze()["verdict"] == "healthy"
    ops = job.ops(0)

    def tagged(tag, *fields):
        return [tuple(op.get(field) for field in fields) for op in ops if op.get("tag") == tag]

    assert tagged("plain", "op", "count", "root") == [
        ("allreduce", 3, None),
        ("broadcast", 4, 1),
        ("reduce", 5, 1),
        ("allgather", 6, None),
        ("allgather", 7, None),
        ("reduce_scatter", 8, None),
        ("gather", 9, 0),
        ("scatter", 10, 0),
        ("alltoallv", 12, None),
        ("barrier", 0, None),
        ("barrier", 0, None),
    ]
    first = ("pair", "i64", job.place("calls.py", "first"))
    assert tagged("plain", "comm_name", "dtype", "call_site")[0] == first
    assert tagged("alone", "op") == tagged("refused", "op") == []
    assert tagged("objects", "op") == [("allgather",)] * 2
    assert tagged("functional", "op", "count") == [
        ("allreduce", 5),
        ("allgather", 6),
        ("reduce_scatter", 7),
    ]
    assert tagged("compiled", "count", "step") == [(3, 0), (4, 0), (3, 1), (4, 1)]
    assert tagged("last", "step") == [(41,)]
    assert all("/calls.py:" in op["call_site"] for op in ops)
    # PyTorch 2.4 has no way to tell when a functional reduce-scatter ends.
    assert {op["state"] for op in ops if op.get("tag") != "functional"} == {"success"}

    theirs = job.ops(1)
    transfers = [
        (op["op"], op["peer"], op["count"]) for op in theirs if op.get("tag") == "transfers"
    ]
    assert transfers == [("recv", 0, 2), ("recv", 0, 3), ("recv", 0, 4), ("send", 0, 4)]
    early, late = (next(op for op in own if op.get("tag") == "overlapped") for own in (ops, theirs))
    assert early["end_ns"] > late["begin_ns"] - 50_000_000


@pytest.mark.parametrize(
    ("style", "kind", "line"),
    [
        ("ddp", "allreduce", "backward"),
        ("fsdp", "reduce_scatter", "backward"),
        ("pipeline", "send", "schedule"),
    ],
)
def test_training(job, style, kind, line):
    job.command(*job.profiled(*job.torchrun(2, "train.py", style)))
    answer = job.analyze()
    assert (answer["verdict"], answer["stacks"], answer["cause"]) == ("healthy", [], None)
    ops = job.ops(0)
    assert {op["state"] for op in ops} == {"success"}
    own = [op for op in ops if op["op"] == kind]
    assert {op["step"] for op in own} == {0, 1, 2, 3}
    assert own[-1]["call_site"] == job.place("train.py", line)


def test_hugging_faces_trainer_learns_the_same(job):
    job.command(*job.torchrun(2, "trainer.py", "alone.json"))
    job.command(*job.profiled(*job.torchrun(2, "trainer.py", "attached.json")))
    alone, attached = (
        json.loads((job.folder / name).read_text()) for name in ("alone.json", "attached.json")
    )
    assert len(alone["losses"]) == 6 and attached == alone
    assert {op["step"] for op in job.ops(0) if op["op"] == "allreduce"} >= set(range(6))
    assert job.analyze()["verdict"] == "healthy"
