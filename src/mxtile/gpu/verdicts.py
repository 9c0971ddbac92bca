"""Which families of kernels a GPU may run. This module does not need Triton."""

import logging
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import torch

T = TypeVar("T")

_log = logging.getLogger("mxtile.gpu")


class KernelError(RuntimeError):
    """Kernels could not be compiled or launched, or their results differ from the reference's."""


class FallbackWarning(RuntimeWarning):
    """Work on a GPU runs on the reference, because kernels failed."""


class Family(Protocol):
    """A hashable description of calls that run the same kernels. Its `str` names them for the user."""

    def check(self, device: torch.device) -> None:
        """Run the kernels on a small input, and raise if they differ from the reference."""


def reason_of(error: Exception) -> str:
    """Return an error in one line. Triton's compiler quotes the kernel first, and gives the cause last."""
    lines = str(error).strip().splitlines()
    last = lines[-1].strip() if lines else "no message"
    return last if isinstance(error, KernelError) else f"{type(error).__name__}: {last}"


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class Verdicts:
    """The outcome of each family's check on one device.

    Without `may_fall_back`, a family that has failed raises a `KernelError` at each use.
    """

    def __init__(self, device: torch.device, may_fall_back: bool) -> None:
        self._device = device
        self._may_fall_back = may_fall_back
        self._failures: dict[Family, str | None] = {}  # None for a family that has passed
        self._checking = threading.Lock()
        self._first_warning = threading.Lock()  # taken once, and never released

    def allows(self, family: Family) -> bool:
        """Return whether these kernels may run, after checking them if this is their first use."""
        try:
            failure = self._failures[family]
        except KeyError:
            failure = self._first_use(family)
        if failure is not None:
            self.fall_back(str(family), failure)
        return failure is None

    def run(self, family: Family, kernels: Callable[[], T], reference: Callable[[], T]) -> T:
        """Return the result of the kernels if their family is allowed, and otherwise that of the reference."""
        return LayerVerdicts(self).run(family, lambda: family, kernels, reference)

    def revoke(self, family: Family, error: KernelError) -> None:
        """Fail a family that passed. Triton compiles again for other sizes and strides, and that too can fail."""
        self._record(family, reason_of(error))
        self.fall_back(str(family), reason_of(error))

    def fall_back(self, work: str, reason: str) -> None:
        """Warn the first time that any work is left to the reference, or raise if none may be."""
        problem = f"Triton's kernels for {work} cannot be used on {self._device} ({reason})"
        if not self._may_fall_back:
            raise KernelError(f"{problem}, and MXTILE_BACKEND=triton forbids the reference")
        if self._first_warning.acquire(blocking=False):
            outcome = "That work, and any other whose kernels fail, runs on the much slower reference"
            warnings.warn(f"{problem}. {outcome}.", FallbackWarning, stacklevel=2)

    def _record(self, family: Family, failure: str | None) -> None:
        self._failures[family] = failure
        _log.info("%s on %s: %s", family, self._device, failure or "passed")

    def _first_use(self, family: Family) -> str | None:
        if is_capturing(self._device):
            raise RuntimeError(
                f"the kernels for {family} are checked on first use, which a CUDA graph cannot capture; "
                "make the same call once before capturing it"
            )
        with self._checking:
            if family not in self._failures:
                self._record(family, self._check(family))
        return self._failures[family]

    def _check(self, family: Family) -> str | None:
        """Return why the family fails, or None. A lack of memory says nothing about kernels, so it is raised."""
        # A new thread has none of the caller's modes: autocast, a default device, inference mode or a tracer.
        with ThreadPoolExecutor(1, "mxtile-check") as thread:
            error = thread.submit(family.check, self._device).exception()
        if error is None:
            return None
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or not isinstance(error, Exception):
            raise error
        return reason_of(error)


class LayerVerdicts:
    """The verdicts for one layer, whose family depends only on the shape of its batch.

    Describing a family adds a fifth to the host's time for a call, so a batch like the last skips that.
    """

    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._allowed_batch: object = None

    def run(
        self, batch: object, family: Callable[[], Family], kernels: Callable[[], T], reference: Callable[[], T]
    ) -> T:
        if batch == self._allowed_batch or self._verdicts.allows(family()):
            self._allowed_batch = batch
            try:
                return kernels()
            except KernelError as error:
                self._allowed_batch = None
                self._verdicts.revoke(family(), error)
        return reference()
