"""Launching the team: on one stage alone, or on a list of them that is built once and run many times."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from mxtile.cpu import team
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import driver
from mxtile.cpu.jobs import COUNTER_BYTES, LAUNCH, RESULT, STAGES, Launch, Stage
from mxtile.cpu.memory import Record, allocate, scratch, words
from mxtile.formats.strips import LINE, round_up

# A stage that runs alone has all of this at the start of the calling thread's scratch.
_ROWS_AT = STAGES + 8 * len(Stage._fields)
_COUNTERS = round_up(_ROWS_AT + 8, LINE)
_JOB = _COUNTERS + COUNTER_BYTES
_SCRATCH = 2048


@cache
def _header(job_words: int) -> struct.Struct:
    """Return the packer of a launch, its one stage, the rows, zeroed counters, and a job of this many words."""
    launch_words = (_ROWS_AT + 8 - LAUNCH) // 8
    return struct.Struct(f"{LAUNCH}x{launch_words}q{_JOB - _ROWS_AT - 8}x{job_words}q")


class Driver:
    """The body of a stage, to be run alone."""

    def __init__(self, name: str, isa: Isa) -> None:
        self.body = driver(name, isa)
        self._entry = driver("stages", isa)

    def run(self, job: Sequence[int], rows: int, threads: int, scratch_bytes: int) -> int:
        """Return what the body left as its RESULT. This is on the path of every call, so the records are bare words."""
        space = scratch.reserve(_SCRATCH + scratch_bytes)
        base = space.address
        stage = self.body, base + _COUNTERS, base + _JOB, base + _SCRATCH, base + _ROWS_AT, threads
        _header(len(job)).pack_into(space.bytes, 0, 1, team.RELAX, *stage, rows, *job)
        team.run(self._entry, base, threads)
        return space.words[(_COUNTERS + RESULT) // 8]


class Work(NamedTuple):
    """A stage that has yet to be given its place in a list."""

    body: int
    job: Record
    rows_at: int


class StageList:
    """Stages that share their scratch, and that run in order in one launch. One caller uses it at a time."""

    def __init__(self, isa: Isa, works: Sequence[Work], scratch_at: int, threads: int) -> None:
        self._entry = driver("stages", isa)
        self._works = works
        self._threads = threads
        # The counters come right before the launch, so that one call clears them all and the count of arrivals.
        self._cleared = len(works) * COUNTER_BYTES + LAUNCH
        self._memory = allocate(self._cleared + STAGES + len(works) * 8 * len(Stage._fields))
        self._start = self._memory.data_ptr()
        stages = [
            Stage(
                body=work.body,
                counters=self._start + number * COUNTER_BYTES,
                job=work.job.address,
                scratch=scratch_at,
                rows_at=work.rows_at,
                threads=threads,
            )
            for number, work in enumerate(works)
        ]
        launch = words([Launch(stage_count=len(stages), relax=team.RELAX), *stages])
        struct.pack_into(f"{len(launch)}q", self._memory.numpy().data, self._cleared, *launch)

    def run(self) -> None:
        ctypes.memset(self._start, 0, self._cleared)
        team.run(self._entry, self._start + self._cleared - LAUNCH, self._threads)
