"""The jobs and records of a decoder's step. Their fields are addresses, counts, and strides in bytes."""

from typing import Generic, NamedTuple

from mxtile.cpu.jobs import Conversion
from mxtile.cpu.records import Word


class TokensJob(NamedTuple):
    """A kernel runs on each few tokens, and their rows of `source` are then staged for the products that follow."""

    kernel: int  # 0 for none
    details: int  # the kernel's record
    source: int
    stride: int
    columns: int
    inputs: int  # Staging records
    input_count: int
    thread_bytes: int


class Staging(NamedTuple):
    conversion: Conversion
    staged: int
    stride: int


class ProjectionsJob(NamedTuple):
    """Products whose inputs are already staged."""

    projections: int  # Projection records
    projection_count: int
    thread_bytes: int


class Projection(NamedTuple):
    product: int
    bias: int
    rows_at: int  # where its number of rows is kept
    columns: int
    staged: int
    staged_stride: int
    out: int
    out_stride: int


class Lookup(NamedTuple, Generic[Word]):
    """What starts a step: each token's embedding, and the angles of its position."""

    table_at: Word  # where the address of the embeddings is kept
    ids: Word
    positions: Word
    columns: Word
    residual: Word
    frequencies: Word
    frequency_count: Word
    angles: Word  # float32: each token's cosines, and then its sines


class ResidualSum(NamedTuple, Generic[Word]):
    """Rows [tokens, columns] that join the float32 residual stream, which is then normed."""

    columns: Word
    residual: Word
    branch: Word  # 0 for none
    shared: Word  # a second branch; 0 for none
    shared_gate: Word  # a float32 for each token, whose sigmoid scales that; 0 for none
    weight: Word
    out: Word


class Rotation(NamedTuple, Generic[Word]):
    stride: Word  # between tokens, for queries, keys and values alike
    query_norm: Word
    key_norm: Word


class Gating(NamedTuple, Generic[Word]):
    """Rows that hold a gate and then an up projection. The result replaces the gate."""

    rows: Word
    stride: Word
    columns: Word


class Choice(NamedTuple, Generic[Word]):
    logits: Word  # float32 [tokens, experts]
    correction_bias: Word
    ids: Word  # int64 [tokens, top_k]
    weights: Word  # float32 [tokens, top_k]
