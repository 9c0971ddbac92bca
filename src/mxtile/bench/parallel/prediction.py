"""What the model gives for DeepSeek-V3 on many ranks."""

from mxtile.bench.parallel import model
from mxtile.bench.workload import LAYERS

# What it assumes of a rank, which is about one socket.
_TOKENS, _OPERATIONS, _LATENCY = 512, 10e12, 50e-6


def predict() -> dict[str, dict[str, object]]:
    sizes, order = LAYERS["deepseek-v3"], "default / MXFP8 return / plain"
    arithmetic = 6 * _TOKENS * sizes.top_k * sizes.hidden * sizes.inter / _OPERATIONS
    volumes: dict[str, object] = {}
    sections = {f"DeepSeek-V3, kB per token: {order}": volumes}
    for gigabits in (10, 25, 100):
        speed, times = gigabits * 1e9 / 8, sections.setdefault(f"predicted ms at {gigabits} Gbit/s: {order}", {})
        for ranks in (8, 16, 32, 64, 128, 256):
            loads = [model.traffic(sizes, ranks, _TOKENS, speed, back=back) for back in (None, "mxfp8")]
            loads.append(model.plain_traffic(sizes, ranks, _TOKENS))
            seconds = [model.seconds(load, arithmetic, speed, _LATENCY) for load in loads]
            volumes[f"{ranks} ranks"] = " / ".join(f"{load.total / _TOKENS / 1e3:.0f}" for load in loads)
            times[f"{ranks} ranks"] = " / ".join(f"{1e3 * each:.0f}" for each in seconds)
    return sections
