"""What is refused from a checkpoint's headers, before minutes go into loading its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mxtile.cli.console import size
from mxtile.formats import FORMATS
from mxtile.formats.elements import E8M0
from mxtile.models.recipe import Recipe

if TYPE_CHECKING:
    from mxtile.models.summary import Summary

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def refuse_idle_options(model: str, summary: "Summary", recipe: Recipe, places_experts: bool = False) -> None:
    """Refuse options that this checkpoint leaves nothing to do for. Asking for the format that it has is fine."""
    if recipe.dense:
        formats = {row.format for row in summary.rows if not row.is_experts and row.kernel not in ("", "PyTorch")}
        if recipe.dense.name not in formats:
            raise ValueError(f"--dense {recipe.dense} has no effect: {model} has no float dense layers to quantize")
    if recipe.rule != "floor":
        new_formats = {row.format for row in summary.rows if row.quantized_on_load}
        # Experts that the family rearranges as it loads are quantized afterwards, and the summary shows them float.
        if recipe.experts and not any(row.is_experts for row in summary.rows):
            new_formats.add(recipe.experts.name)
        if not any(FORMATS[name].scale == E8M0 for name in new_formats):
            raise ValueError(f"--rule {recipe.rule} has no effect: the MX scales of {model} are already chosen")
    if places_experts and all(len(row.shape) < 3 for row in summary.rows):
        raise ValueError(f"--experts-device has no effect: {model} has no experts")


def _control_group_limits() -> list[int]:
    """Return the memory limits of this process's control group and of those above it, in either version."""
    limits = []
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        files = [_CGROUPS / controllers / folder / name for folder in (group, *group.parents)]
        texts = [file.read_text().strip() for file in files if file.is_file()]
        limits += [int(text) for text in texts if text != "max"]
    return limits


def memory_limit() -> int | None:
    """Return the most that Linux lets this process hold, swap included; or None where the system does not tell."""
    try:
        fields = dict(line.split(":") for line in (_PROC / "meminfo").read_text().splitlines())
        limits = _control_group_limits()
    except OSError:
        return None
    installed, swap = (1024 * int(fields[name].split()[0]) for name in ("MemTotal", "SwapTotal"))
    return min([installed, *limits]) + swap


def refuse_too_large(model: str, summary: "Summary", placement: Mapping[str, Any], ranks: int = 1) -> None:
    """Refuse weights that cannot fit. Linux would grant the memory, and kill the process without a word on its use."""
    dense_on_cpu = placement["device_map"] is None
    experts_device = placement["experts_device"]
    experts_on_cpu = dense_on_cpu if experts_device is None else experts_device.type == "cpu"
    needed = 0
    if dense_on_cpu:
        needed += sum(row.nbytes for row in summary.rows if not row.is_experts)
    if experts_on_cpu:
        needed += sum(row.nbytes for row in summary.rows if row.is_experts) // ranks
    limit = memory_limit()
    if limit is not None and needed > limit:
        raise MemoryError(
            f"the weights of {model} take {size(needed)}, and this process can have {size(limit)}; "
            "`mxtile info` shows what --quantize and --dense would save"
        )
