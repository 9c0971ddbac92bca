"""The layer as llama.cpp and ik_llama.cpp run it, through their ggml libraries."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch

from mxtile.bench.workload import Layer
from mxtile.exchange import to_gguf

_F32, _I32, _MXFP4, _SILU = 0, 26, 39, 10


class _Context(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class _Library:
    """Attributes are ggml's functions, with every argument and result a 64-bit word."""

    def __init__(self, paths: list[Path]) -> None:
        self._libraries = [ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL) for path in paths]

    def __getattr__(self, name: str) -> Any:
        found = next((getattr(library, name) for library in self._libraries if hasattr(library, name)), None)
        if found is None:
            raise OSError(f"this build of ggml has no {name}")
        found.restype = ctypes.c_int64
        self.__dict__[name] = lambda *args: found(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in args))
        return self.__dict__[name]


@cache
def _library(folder: str, fork: bool) -> _Library:
    return _Library(
        [Path(folder, name) for name in (["libggml.so"] if fork else ["libggml-base.so", "libggml-cpu.so"])]
    )


class Ggml:
    def __init__(self, layer: Layer, folder: str, threads: int, fork: bool, repack: bool) -> None:
        self.layer, self.fork, self.g = layer, fork, _library(folder, fork)
        g, context = self.g, self._context()
        self.backend = g.ggml_backend_cpu_init()
        g.ggml_backend_cpu_set_n_threads(self.backend, threads)
        matrices = layer.gate_up[: layer.inter], layer.gate_up[layer.inter :], layer.down
        self.weights = [g.ggml_new_tensor_3d(context, _MXFP4, *q.shape[::-1], layer.experts) for q in matrices]
        kind = g._Z35ggml_backend_cpu_repack_buffer_typev() if repack and not fork else g.ggml_backend_cpu_buffer_type()
        g.ggml_backend_alloc_ctx_tensors_from_buft(context, kind)
        for tensor, q in zip(self.weights, matrices):
            self._set(tensor, torch.from_numpy(to_gguf(q)).repeat(layer.experts, 1, 1))
            if fork and repack:
                g.iqk_repack_tensor(tensor)
        self._graphs: dict[int, tuple[int, list[int], int, torch.Tensor]] = {}

    def _context(self) -> int:
        return self.g.ggml_init(_Context(1 << 22, None, True))

    def _set(self, tensor: int, data: torch.Tensor) -> None:
        self.g.ggml_backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)

    def _graph(self, tokens: int) -> tuple[int, list[int], int, torch.Tensor]:
        g, c, (gate, up, down) = self.g, self._context(), self.weights
        hidden, top_k = self.layer.hidden, self.layer.top_k
        x, ids = g.ggml_new_tensor_3d(c, _F32, hidden, 1, tokens), g.ggml_new_tensor_2d(c, _I32, top_k, tokens)
        weights = g.ggml_new_tensor_3d(c, _F32, 1, top_k, tokens)
        if self.fork:
            routes = g.ggml_mul_mat_id(c, down, g.ggml_moe_up_gate(c, up, gate, x, ids, _SILU), ids)
            out = g.ggml_mul_multi_add(c, routes, weights)
        else:
            h = g.ggml_swiglu_split(c, g.ggml_mul_mat_id(c, gate, x, ids), g.ggml_mul_mat_id(c, up, x, ids))
            routes = g.ggml_mul(c, g.ggml_mul_mat_id(c, down, h, ids), weights)
            out, *rest = (
                g.ggml_view_2d(c, routes, hidden, tokens, 4 * hidden * top_k, 4 * hidden * j) for j in range(top_k)
            )
            for slot in rest:
                out = g.ggml_add(c, out, slot)
        graph = g.ggml_new_graph(c)
        g.ggml_build_forward_expand(graph, out)
        g.ggml_backend_alloc_ctx_tensors(c, self.backend)
        return graph, [x, ids, weights], out, torch.empty(tokens, hidden)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if len(x) not in self._graphs:
            self._graphs[len(x)] = self._graph(len(x))
        graph, inputs, out, result = self._graphs[len(x)]
        for tensor, data in zip(inputs, (x.float(), ids.int(), weights)):
            self._set(tensor, data)
        self.g.ggml_backend_graph_compute(self.backend, graph)
        self.g.ggml_backend_tensor_get(out, result.data_ptr(), 0, result.nbytes)
        return result
