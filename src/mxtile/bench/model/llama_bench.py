"""A whole model in ik_llama.cpp and llama.cpp, through the llama-bench program that each of them has.

It does no sampling. It has no batches of sequences either, so one step of as many tokens stands in for a batch.
"""

import json
import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from mxtile.bench.model.work import ANSWER_TOKENS, PROMPT_TOKENS, REPEATS, SEQUENCES, TURN_TOKENS, Rates, Work
from mxtile.bench.processes import huge_pages

_STEP_SIZES = "512,2048"  # The engines cut a long prompt into steps, and either size may be the faster.


class Test(NamedTuple):
    """The fields that tell llama-bench's results apart."""

    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0


class Run(NamedTuple):
    """One start of llama-bench, and the work that each of its tests stands for."""

    flags: str
    tests: dict[Test, Work]


_SHORT_RUN = Run(
    flags=f"-r {REPEATS} -p {PROMPT_TOKENS},{SEQUENCES} -n {ANSWER_TOKENS}",
    tests={
        Test(n_prompt=PROMPT_TOKENS): Work.PROMPT,
        Test(n_prompt=SEQUENCES): Work.BATCH,
        Test(n_gen=ANSWER_TOKENS): Work.TOKEN,
    },
)


def _long_prompt_run(depth: int) -> Run:
    return Run(f"-r 1 -p {depth} -n 0 -ub {_STEP_SIZES}", {Test(n_prompt=depth): Work.LONG_PROMPT})


class LlamaBench(ABC):
    """One engine's program, with the GGUF file that it runs."""

    name: str
    _own_option: str  # which the other engine's program does not have

    def __init__(self, program: Path, gguf: Path) -> None:
        self._program = program.absolute()  # A bare name would be looked up in PATH.
        self._gguf = gguf
        if "," in str(gguf):
            raise ValueError(f"llama-bench reads a comma as the end of a path, so it cannot open {gguf}")
        self._help = self._start("--help").stdout
        if self._own_option not in self._help:
            raise ValueError(f"{program} is not {self.name}'s llama-bench: its help names no {self._own_option}")

    @abstractmethod
    def _modes(self) -> list[str]:
        """Return the flags of each way in which the engine can hold the weights."""

    @abstractmethod
    def _run_at(self, depth: int) -> Run:
        """Return the run for the work that follows a long prompt."""

    def rates(self, depth: int) -> Rates:
        """Time all the work once, and return the best rate of any mode for each."""
        best: Rates = {}
        for mode in self._modes():
            for run in (_SHORT_RUN, _long_prompt_run(depth), self._run_at(depth)):
                for work, rate in self._time(run, mode):
                    best[work] = max(rate, best.get(work, 0.0))
        return best

    def _start(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        command = [str(self._program), *arguments]
        return subprocess.run(command, env=os.environ | huge_pages(), capture_output=True, text=True, errors="replace")

    def _time(self, run: Run, mode: str) -> Iterator[tuple[Work, float]]:
        # Weights are read into memory, since a mapped file gets no huge pages. No layer goes to a GPU.
        unmapped = "--load-mode none" if "--load-mode" in self._help else "-mmp 0"
        flags = f"-t {torch.get_num_threads()} -ngl 0 -fa 1 -o json {unmapped} {mode} {run.flags}"
        done = self._start("-m", str(self._gguf), *flags.split())
        if done.returncode:
            last_words = done.stderr.strip().rpartition("\n")[2]
            raise OSError(f"{self.name} failed on {self._gguf} with status {done.returncode}: {last_words}")
        try:
            # ik_llama.cpp may print other lines before the results.
            for row in json.loads(done.stdout[done.stdout.index("[\n") :]):
                test = Test(row["n_prompt"], row["n_gen"], row.get("n_depth", 0))
                yield run.tests[test], max(row["samples_ts"])
        except (ValueError, LookupError, TypeError) as error:
            raise OSError(f"{self._program} did not print the results that were asked for ({error!r})") from error


class IkLlamaCpp(LlamaBench):
    """Its program cannot time a prompt that follows another, so it has no rate for the next turn."""

    name = "ik_llama.cpp"
    _own_option = "--run-time-repack"

    def _modes(self) -> list[str]:
        return ["-rtr 0", "-rtr 1"]

    def _run_at(self, depth: int) -> Run:
        tests = {Test(n_prompt=depth, n_gen=ANSWER_TOKENS): Work.DEEP_TOKEN}
        return Run(f"-r 1 -p 0 -n 0 -gp {depth},{ANSWER_TOKENS}", tests)


class LlamaCpp(LlamaBench):
    name = "llama.cpp"
    _own_option = "--n-depth"

    def _modes(self) -> list[str]:
        return [""]  # It repacks the weights by itself.

    def _run_at(self, depth: int) -> Run:
        tests = {
            Test(n_prompt=TURN_TOKENS, n_depth=depth): Work.NEXT_TURN,
            Test(n_gen=ANSWER_TOKENS, n_depth=depth): Work.DEEP_TOKEN,
        }
        return Run(f"-r 1 -p {TURN_TOKENS} -n {ANSWER_TOKENS} -d {depth}", tests)
