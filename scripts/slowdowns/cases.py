"""The jobs that accuracy.py runs."""

from dataclasses import dataclass, replace

RANKS = 4


@dataclass(frozen=True)
class Case:
    source: str
    """`mpi` under `collscope run`, or gloo with PyTorch's `dumps` or `kineto` traces."""
    shape: str
    steps: int
    work_ms: float
    slow_rank: int = 0
    """-1: another rank in each step."""
    delay_ms: float = 0
    onset: int = 0
    computes: bool = False
    """The ranks use the processor, and do not sleep."""
    ring: int = 2048
    repeat: int = 0

    @property
    def name(self) -> str:
        return "-".join(str(value) for value in vars(self).values())

    def without_delay(self) -> "Case":
        return replace(self, delay_ms=0)


def delayed(source: str) -> list[Case]:
    """The delays are large, so that a busy machine's noise does not hide what they cost."""
    cases = [
        Case(source, "data", 20, 30, 2, 500),
        Case(source, "data", 40, 30, 1, 500, onset=24),
        Case(source, "pipeline", 14, 120, 3, 720),
        Case(source, "pipeline", 22, 120, 1, 720, onset=10),
        Case(source, "data", 24, 30, -1, 200),
    ]
    if source == "mpi":
        cases += [
            Case(source, "halo", 20, 20, 0, 500),
            Case(source, "halo", 50, 20, 2, 500, onset=35),
            # The onset is long gone from these rings.
            Case(source, "data", 60, 15, 3, 400, onset=30, ring=48),
        ]
    return cases


def healthy(source: str, count: int) -> list[Case]:
    shapes = ["data", "pipeline", "halo"] if source == "mpi" else ["data", "pipeline"]
    return [
        Case(source, shapes[n % len(shapes)], [20, 40, 60, 30][n % 4], [6, 12, 3, 24, 9][n % 5],
             computes=n % 7 < 3, repeat=n + 1)
        for n in range(count)
    ]  # fmt: skip
