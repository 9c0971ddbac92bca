"""The layer as kt-kernel runs it, through the extension module in its wheel."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch

from mxtile.bench.workload import Engine, Layer
from mxtile.tensor.dtypes import bits

# Its class, bits and group size for each format.
KINDS = {
    "mxfp4": ("AMXFP4_KGroup_MOE", 4, 32),
    "int4": ("AMXInt4_KGroup_MOE", 4, 32),
    "fp8_block": ("AMXFP8_MOE", 8, 128),
}


@cache
def _engine(folder: str, threads: int) -> tuple[Any, Any]:
    host = llvm.get_host_cpu_features()
    build = "amx" if host.get("amx-int8") else "avx512_bf16" if host.get("avx512bf16") else None
    path = next(Path(folder).rglob(f"_kt_kernel_ext_{build}.*.so"), None)
    spec = path and importlib.util.spec_from_file_location("kt_kernel_ext", path)
    if not spec or not spec.loader:
        raise OSError(f"{folder} holds no build of kt-kernel for this processor; these kernels need AVX-512 BF16")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    pool = module.WorkerPoolConfig()
    pool.subpool_count, pool.subpool_numa_map, pool.subpool_thread_count = 1, [0], [threads]
    return module, module.CPUInfer(pool)


class Kt(Engine):
    def __init__(self, layer: Layer, folder: str, threads: int, most_tokens: int) -> None:
        module, self.engine = _engine(folder, threads)
        kind, width, group = KINDS[layer.format]
        self.top_k, self.kept = layer.top_k, [torch.zeros(layer.experts, dtype=torch.bool), torch.arange(layer.experts)]
        config = module.moe.MOEConfig(layer.experts, layer.top_k, layer.hidden, layer.inter, self.kept[0].data_ptr())
        config.pool, config.max_len = self.engine.backend_, max(most_tokens, 2048)
        config.quant_config.bits, config.quant_config.group_size, config.quant_config.zero_point = width, group, False
        gate_up, down = layer.stacks()
        for name, q, part in (("gate", gate_up, 0), ("up", gate_up, 1), ("down", down, None)):
            codes = bits(q.codes) ^ (0x88 if layer.format == "int4" else 0)  # its int4 is offset by 8
            scales = q.scales if width == 8 else q.scales.float().bfloat16()
            for field, tensor in ((f"{name}_projs", codes), (f"{name}_scales", scales)):
                self.kept.append((tensor if part is None else tensor.chunk(2, dim=1)[part]).contiguous())
                setattr(config, field, [[each.data_ptr() for each in self.kept[-1]]])
        self.moe = getattr(module.moe, kind)(config)
        self._run(self.moe.load_weights_task(self.kept[1].data_ptr()))

    def _run(self, task: Any) -> None:
        self.engine.submit(task)
        self.engine.sync()

    def feed(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        tokens = torch.tensor([len(x)], dtype=torch.int32)
        self._out = torch.zeros_like(x)
        self._inputs = tokens, ids, weights, x  # The task holds only their addresses.
        addresses = (tensor.data_ptr() for tensor in (ids, weights, x, self._out))
        self._task = self.moe.forward_task(tokens.data_ptr(), self.top_k, *addresses, False)

    def compute(self) -> None:
        self._run(self._task)

    def result(self) -> torch.Tensor:
        return self._out
