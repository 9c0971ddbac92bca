"""A description as a list of stages, with the buffers between them. One list serves every batch that fits those."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from mxtile.cpu import attention as attention_jobs
from mxtile.cpu.attention_jobs import NO_WINDOW, Pages, Span, Strides
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import driver, kernel
from mxtile.cpu.jobs import SPARE, MoeJob, spare_bytes
from mxtile.cpu.kernels import residual, rotary, router
from mxtile.cpu.kernels.attention import Scoring
from mxtile.cpu.launch import StageList, Work
from mxtile.cpu.matmul import PreparedProduct, prepare
from mxtile.cpu.memory import Record, allocate
from mxtile.cpu.moe import FusedExperts
from mxtile.cpu.records import TILE
from mxtile.cpu.step_jobs import (
    Choice,
    Gating,
    Lookup,
    Projection,
    ProjectionsJob,
    ResidualSum,
    Rotation,
    Staging,
    TokensJob,
)
from mxtile.decoder.cache import KINDS, CacheLayout
from mxtile.decoder.description import Block, Dense, GroupedAttention, Mlp, Moe, Norm, Transformer
from mxtile.formats.elements import Element
from mxtile.formats.strips import LINE, Encoding, round_up
from mxtile.ops.operands import as_quantized
from mxtile.problems import ExpertWeights, Finish
from mxtile.tensor.dtypes import FLOATS

_OUT = Projection._fields.index("out")


class Counts(NamedTuple):
    """What differs from step to step. Tokens whose logits are wanted are `kept`, and they come first."""

    tokens: int
    kept: int
    spans: int
    kept_spans: int
    embeddings: int  # the address of the table that ids index


class Buffer(NamedTuple):
    """A row for each token."""

    address: int
    stride: int

    def after(self, size: int) -> "Buffer":
        return Buffer(self.address + size, self.stride)


class _Product(NamedTuple):
    """A dense layer that is ready to run, and where it writes."""

    prepared: PreparedProduct
    weights: Record
    bias: int
    out: Buffer
    rows_at: int


def _words(count: int) -> memoryview:
    """Return zeroed words that stay at one address: an array cannot be resized while it has a view."""
    return memoryview(array("q", bytes(8 * count)))


def _start(words: memoryview) -> int:
    assert isinstance(words.obj, array)
    return words.obj.buffer_info()[0]


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _element(tensor: torch.Tensor | None) -> Element | None:
    return None if tensor is None else FLOATS[tensor.dtype]


def _rms(norm: Norm) -> residual.RmsNorm:
    return residual.RmsNorm(FLOATS[norm.weight.dtype], norm.epsilon)


class Stages:
    """The caller fills `counts`, `ids`, `positions` and `spans`, and says where the logits go."""

    def __init__(self, isa: Isa, model: Transformer, layout: CacheLayout, capacity: int, threads: int) -> None:
        self.capacity = capacity  # in tokens
        self.threads = threads
        self._isa = isa
        self._model = model
        self._layout = layout
        self._dtype = model.embeddings.dtype
        self._element = FLOATS[self._dtype]
        self._hidden = model.embeddings.shape[1]
        self._buffers: dict[object, torch.Tensor] = {}
        self._segments: list[list[Work] | Callable[[], None]] = [[]]
        self._scratch_bytes = 0

        self.counts = _words(len(Counts._fields))
        self.ids = _words(capacity)
        self.positions = _words(capacity)
        self.spans = _words(capacity * len(Span._fields))
        self._at = Counts(*(_start(self.counts) + 8 * field for field in range(len(Counts._fields))))

        heads = layout.heads
        query_bytes = self._element.size(heads.kv_heads * heads.group * heads.key_width)
        key_bytes = self._element.size(heads.kv_heads * heads.key_width)
        self.queries = self._buffer("projected", round_up(query_bytes + 2 * key_bytes, LINE) | LINE)
        self.keys = self.queries.after(query_bytes)
        self.values = self.keys.after(key_bytes)
        self.attended = self._buffer("attended", query_bytes)
        self.angles = self._buffer("angles", 8 * len(model.frequencies))
        self._residual = self._buffer("residual", 4 * self._hidden)
        self._normed = self._buffer("normed", self._element.size(self._hidden))
        self._branch = self._buffer("branch", self._element.size(self._hidden))
        # What the next residual sum adds, in the words of its record.
        self._pending = {"branch": 0, "shared": 0, "shared_gate": 0}

        self._embed()
        for number, block in enumerate(model.blocks):
            self._block(number, block)
        logits = Buffer(0, self._element.size(len(model.head.weight)))
        head = self._product(model.head, logits, self._at.kept)
        self._norm(model.norm, [head], self._at.kept, model.logit_divisor)
        self._head = self._project([head], self._at.kept).words.data

        self._scratch = allocate(self._scratch_bytes)
        self._runs = [
            StageList(isa, each, self._scratch.data_ptr(), threads).run if isinstance(each, list) else each
            for each in self._segments
        ]

    def run(self, logits_at: int) -> None:
        self._head[_OUT] = logits_at
        for run in self._runs:
            run()

    def _memory(self, name: object, stride: int) -> torch.Tensor:
        """Layers share their buffers."""
        if (name, stride) not in self._buffers:
            self._buffers[name, stride] = allocate(self.capacity * stride).view(self.capacity, stride)
        return self._buffers[name, stride]

    def _buffer(self, name: object, stride: int) -> Buffer:
        return Buffer(self._memory(name, stride).data_ptr(), stride)

    def _add(self, name: str, job: Record, rows_at: int, scratch_bytes: int) -> None:
        works = self._segments[-1]
        assert isinstance(works, list)
        works.append(Work(driver(name, self._isa), job, rows_at))
        self._scratch_bytes = max(self._scratch_bytes, scratch_bytes)

    def _product(self, layer: Dense, out: Buffer, rows_at: int, dtype: torch.dtype | None = None) -> _Product:
        finish = Finish(dtype or self._dtype, layer.bias)
        weight = as_quantized("weight", layer.weight)
        prepared, weights = prepare(Encoding(self._element), weight, finish, layer.input_format)
        return _Product(prepared, weights, _address(layer.bias), out, rows_at)

    def _staged(self, product: _Product) -> Buffer:
        """Products that take their inputs in the same form share them."""
        return self._buffer(product.prepared.input, product.prepared.pairing.row_bytes(product.prepared.k))

    def _tokens(
        self,
        rows_at: int,
        code: int = 0,
        details: Sequence[int] = (),
        source: Buffer | None = None,
        products: Sequence[_Product] = (),
    ) -> None:
        """Add a stage that runs a kernel if there is one, and then stages the source for these products."""
        source = source or self._normed
        columns = products[0].prepared.k if products else self._hidden
        forms = {product.prepared.input: self._staged(product) for product in products}
        inputs = Record([Staging(conversion, *staged) for conversion, staged in forms.items()])
        record = Record(details)
        job = TokensJob(
            kernel=code,
            details=record.address,
            source=source.address,
            stride=source.stride,
            columns=columns,
            inputs=inputs.address,
            input_count=len(forms),
            thread_bytes=round_up(SPARE + spare_bytes(columns), 4096),
        )
        self._add("tokens", Record(job, record, inputs), rows_at, self.threads * job.thread_bytes)

    def _project(self, products: Sequence[_Product], rows_at: int) -> Record:
        """Add a stage of products whose inputs are staged, and return their records."""
        projections = [
            Projection(
                product=product.weights.address,
                bias=product.bias,
                rows_at=product.rows_at,
                columns=product.prepared.n,
                staged=self._staged(product).address,
                staged_stride=self._staged(product).stride,
                out=product.out.address,
                out_stride=product.out.stride,
            )
            for product in products
        ]
        records = Record(projections, products)
        job = ProjectionsJob(records.address, len(products), thread_bytes=round_up(SPARE + spare_bytes(TILE), 4096))
        self._add("projections", Record(job, records), rows_at, self.threads * job.thread_bytes)
        return records

    def _embed(self) -> None:
        model = self._model
        lookup = Lookup(
            table_at=self._at.embeddings,
            ids=_start(self.ids),
            positions=_start(self.positions),
            columns=self._hidden,
            residual=self._residual.address,
            frequencies=model.frequencies.data_ptr(),
            frequency_count=len(model.frequencies),
            angles=self.angles.address,
        )
        constants = self._element, model.embedding_scale, _element(model.frequencies), model.rotation_scale
        self._tokens(self._at.tokens, kernel(residual.look_up, self._isa, *constants), lookup)

    def _norm(self, norm: Norm, products: Sequence[_Product], rows_at: int, divisor: float = 1.0) -> None:
        """Add the pending branches to the residual, norm it, and stage that for these products."""
        rows = ResidualSum(
            columns=self._hidden,
            residual=self._residual.address,
            weight=norm.weight.data_ptr(),
            out=self._normed.address,
            **self._pending,
        )
        code = kernel(residual.add_and_norm, self._isa, self._element, _rms(norm), self._model.residual_scale, divisor)
        self._tokens(rows_at, code, rows, self._normed, products)
        self._pending = {"branch": self._branch.address, "shared": 0, "shared_gate": 0}

    def _block(self, number: int, block: Block) -> None:
        """In the last block, the tokens that are not kept need only their keys and values."""
        is_last = number == len(self._model.blocks) - 1
        rows_at = self._at.kept if is_last else self._at.tokens
        layer = block.attention
        projections = [
            self._product(layer.query, self.queries, rows_at),
            self._product(layer.key, self.keys, self._at.tokens),
            self._product(layer.value, self.values, self._at.tokens),
        ]
        self._norm(block.attention_norm, projections, self._at.tokens)
        self._project(projections, self._at.tokens)
        self._attend(number, layer, attending_at=self._at.kept_spans if is_last else self._at.spans)
        output = self._product(layer.output, self._branch, rows_at)
        self._tokens(rows_at, source=self.attended, products=[output])
        self._project([output], rows_at)
        if isinstance(block.mlp, Moe):
            self._moe(block.mlp_norm, block.mlp, rows_at)
        else:
            first = self._gate_and_up(block.mlp, rows_at)
            self._norm(block.mlp_norm, first, rows_at)
            self._project(first, rows_at)
            self._down(block.mlp, first[0].out, self._branch, rows_at)

    def _attend(self, number: int, layer: GroupedAttention, attending_at: int) -> None:
        heads = self._layout.heads
        norms = [norm.weight if norm else None for norm in (layer.query_norm, layer.key_norm)]
        form = rotary.Rotary(
            pairs=len(self._model.frequencies),
            norm=_rms(layer.query_norm) if layer.query_norm else None,
            norms_each_head=norms[0] is None or len(norms[0]) == layer.head_width,
            clip=layer.clip,
        )
        rotation = Record(Rotation(self.queries.stride, *map(_address, norms)))
        job = attention_jobs.blank_job(self._isa, heads, Scoring(layer.scale, sinks=_element(layer.sinks)))._replace(
            rotate=kernel(rotary.rotate, self._isa, heads, form),
            rotation=rotation.address,
            spans=_start(self.spans),
            attending_at=attending_at,
            angle_bytes=self.angles.stride,
            window=layer.window or NO_WINDOW,
            sinks=_address(layer.sinks),
            strides=Strides(*(self.queries.stride, self._element.size(layer.head_width)) * 3),
            pages=Pages(
                table=8 * self._layout.kinds[number],
                table_stride=8 * len(KINDS),
                offset=self._layout.place(number) * self._layout.layer_bytes,
            ),
        )
        scratch_bytes = attention_jobs.scratch_bytes(heads, self.capacity, self.threads)
        self._add("attention", Record(job, rotation), self._at.spans, scratch_bytes)

    def _gate_and_up(self, mlp: Mlp, rows_at: int) -> list[_Product]:
        size = self._element.size(len(mlp.gate.weight))
        gate = self._buffer("gated", round_up(2 * size, LINE) | LINE)
        return [self._product(mlp.gate, gate, rows_at), self._product(mlp.up, gate.after(size), rows_at)]

    def _down(self, mlp: Mlp, gate: Buffer, out: Buffer, rows_at: int) -> None:
        down = self._product(mlp.down, out, rows_at)
        code = kernel(residual.activate, self._isa, self._element, mlp.activation)
        self._tokens(rows_at, code, Gating(*gate, columns=len(mlp.gate.weight)), gate, [down])
        self._project([down], rows_at)

    def _moe(self, norm: Norm, moe: Moe, rows_at: int) -> None:
        experts = len(moe.router.weight)
        top_k = moe.routing.top_k
        logits = self._buffer("router logits", 4 * experts)
        shared_gate = self._buffer("shared gate", 4)
        first = [self._product(moe.router, logits, rows_at, torch.float32)]
        if moe.shared_gate:
            first.append(self._product(moe.shared_gate, shared_gate, rows_at, torch.float32))
        if moe.shared:
            first += self._gate_and_up(moe.shared, rows_at)
        self._norm(norm, first, rows_at)
        self._project(first, rows_at)
        if moe.shared:
            shared = self._buffer("shared", self._branch.stride)
            self._down(moe.shared, first[-2].out, shared, rows_at)
            self._pending |= {"shared": shared.address, "shared_gate": shared_gate.address if moe.shared_gate else 0}

        ids = self._memory("ids", 8 * top_k).view(torch.int64)
        weights = self._memory("weights", 4 * top_k).view(torch.float32)
        choice = Choice(logits.address, _address(moe.correction_bias), ids.data_ptr(), weights.data_ptr())
        self._tokens(
            rows_at, kernel(router.choose, self._isa, moe.routing, experts, _element(moe.correction_bias)), choice
        )
        if isinstance(moe.experts, ExpertWeights):
            fused = FusedExperts(moe.experts, self._dtype, torch.float32)
            job = MoeJob(
                layer=fused.record.address,
                top_k=top_k,
                x=self._normed.address,
                quantized=False,
                ids=choice.ids,
                weights=choice.weights,
                out=self._branch.address,
                first=0,
            )
            self._add("moe", Record(job, fused), rows_at, fused.scratch_bytes(self.capacity, top_k, self.threads))
        else:
            x, out = (self._memory(name, self._branch.stride).view(self._dtype) for name in ("normed", "branch"))
            rows = self.counts[self._at.index(rows_at) :]
            self._segments += [partial(_call_experts, moe.experts, rows, x, ids, weights, out), []]


def _call_experts(
    experts: Callable[..., torch.Tensor],
    rows: memoryview,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Even with no rows, since other ranks may be waiting for these experts."""
    count = rows[0]
    out[:count] = experts(x[:count], ids[:count], weights[:count])
