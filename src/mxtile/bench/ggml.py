"""The layer as llama.cpp and ik_llama.cpp run it, through their ggml libraries."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxtile.bench.workload import Engine, Layer
from mxtile.exchange import to_gguf

_F32, _I32, _MXFP4, _SILU = 0, 26, 39, 10
_CONTEXT_BYTES = 256 << 20


class _Context(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class _Library:
    """Attributes are ggml's functions, with every argument and result a 64-bit word."""

    def __init__(self, paths: list[Path]) -> None:
        self._libraries = [ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL) for path in paths]
        # Every layer describes its tensors and graphs in this one context, since ik_llama.cpp allows only 64.
        self.context = self.ggml_init(_Context(size=_CONTEXT_BYTES, buffer=None, no_alloc=True))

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


class _Graph(NamedTuple):
    """The addresses of a graph for one number of tokens, and of its tensors."""

    address: int
    inputs: tuple[int, int, int]
    output: int


class Ggml(Engine):
    """The layer in ik_llama.cpp if `fork`, or else in llama.cpp."""

    def __init__(self, layer: Layer, folder: str, threads: int, fork: bool, repack: bool) -> None:
        self.layer = layer
        self.fork = fork
        self.g = g = _library(folder, fork)
        self.backend = g.ggml_backend_cpu_init()
        g.ggml_backend_cpu_set_n_threads(self.backend, threads)

        context = g.context
        widths = (layer.hidden, layer.inter), (layer.hidden, layer.inter), (layer.inter, layer.hidden)
        self.weights = [g.ggml_new_tensor_3d(context, _MXFP4, k, n, layer.experts) for k, n in widths]
        kind = g._Z35ggml_backend_cpu_repack_buffer_typev() if repack and not fork else g.ggml_backend_cpu_buffer_type()
        g.ggml_backend_alloc_ctx_tensors_from_buft(context, kind)
        gate_up, down = (torch.from_numpy(to_gguf(stack)) for stack in layer.stacks())
        for tensor, blocks in zip(self.weights, (*gate_up.chunk(2, dim=1), down)):
            self._set(tensor, blocks.contiguous())
            if fork and repack:
                g.iqk_repack_tensor(tensor)
        self._graphs: dict[int, _Graph] = {}
        self._tokens = 0  # in the batch that was fed last

    def _set(self, tensor: int, data: torch.Tensor) -> None:
        self.g.ggml_backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)

    def _graph(self, tokens: int) -> _Graph:
        g, c, (gate, up, down) = self.g, self.g.context, self.weights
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
        return _Graph(graph, inputs=(x, ids, weights), output=out)

    def feed(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        self._tokens = len(x)
        if self._tokens not in self._graphs:
            self._graphs[self._tokens] = self._graph(self._tokens)
        for tensor, data in zip(self._graphs[self._tokens].inputs, (x.float(), ids.int(), weights)):
            self._set(tensor, data)

    def compute(self) -> None:
        self.g.ggml_backend_graph_compute(self.backend, self._graphs[self._tokens].address)

    def result(self) -> torch.Tensor:
        out = torch.empty(self._tokens, self.layer.hidden)
        self.g.ggml_backend_tensor_get(self._graphs[self._tokens].output, out.data_ptr(), 0, out.nbytes)
        return out
