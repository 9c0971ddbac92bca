"""Formats: an element type, a block shape and a scale type."""

from dataclasses import dataclass, replace

from mxtile.formats import elements as e

Block = tuple[int | None, int | None]
RULES = ("floor", "ceil", "mse")
ROUNDINGS = ("nearest", "away", "floor")


@dataclass(frozen=True, eq=False)
class Format:
    """How a tensor is quantized. It prints as its preset's name, and compares equal to that name."""

    name: str
    element: e.Element
    block: Block = (None, None)  # rows and columns that share a scale; None spans the axis
    scale: e.Element | None = None

    @property
    def two_level(self) -> bool:
        """Whether block scales are too narrow to do without a global scale."""
        return isinstance(self.scale, e.Minifloat)

    def extent(self, rows: int, columns: int) -> tuple[int, int]:
        """The size of a full block in a matrix of this shape."""
        return max(1, min(self.block[0] or rows, rows)), max(1, min(self.block[1] or columns, columns))

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of a matrix of this shape."""
        height, width = self.block
        return -(-rows // height) if height else 1, -(-columns // width) if width else 1

    def __str__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Format) else self.name == other

    def __hash__(self) -> int:
        return hash(self.name)


FORMATS = {
    f.name: f
    for f in (
        Format("mxfp4", e.E2M1, (1, 32), e.E8M0),
        Format("mxfp4_e1m2", e.E1M2, (1, 32), e.E8M0),
        Format("mxfp6", e.E2M3, (1, 32), e.E8M0),
        Format("mxfp6_e3m2", e.E3M2, (1, 32), e.E8M0),
        Format("mxfp8", e.E4M3, (1, 32), e.E8M0),
        Format("mxfp8_e5m2", e.E5M2, (1, 32), e.E8M0),
        Format("mxint8", e.MXINT8, (1, 32), e.E8M0),
        Format("nvfp4", e.E2M1, (1, 16), e.E4M3),
        Format("int8", e.INT8, (1, None), e.FP32),
        Format("fp8", e.E4M3, (1, None), e.FP32),
        Format("fp8_e5m2", e.E5M2, (1, None), e.FP32),
        Format("hif8", e.HIF8, (1, None), e.FP32),
        Format("fp8_block", e.E4M3, (128, 128), e.FP32),
        Format("int4", e.INT4, (1, 128), e.FP32),
        # Without scales: these let float weights be packed like any others.
        Format("bf16", e.BF16),
        Format("fp16", e.FP16),
        Format("fp32", e.FP32),
    )
}
# What input_format="auto" takes for integer weights. Blocks of 128 are 7% faster, but cost too much accuracy.
AUTO_INT8 = replace(FORMATS["int8"], name="auto", block=(1, 64))
# Under "auto", a value is massive if it is over MASSIVE_RATIO times all but MOST_MASSIVE of its block's. A product
# takes those as they are, and the block's scale is chosen for the others.
MASSIVE_RATIO = 12.0
MOST_MASSIVE = 8


def get_format(format: str | Format, block: Block | None = None, argument: str = "format") -> Format:
    """A preset by name, with another block shape if one is given. Errors call it `argument`."""
    if not isinstance(format, str | Format):
        raise TypeError(f"{argument} must be a format's name, got {type(format).__name__}")
    if isinstance(format, str):
        if format not in FORMATS:
            raise ValueError(f"{argument} must be one of {', '.join(FORMATS)}; got unknown format {format!r}")
        format = FORMATS[format]
    if block is None:
        return format
    pair = isinstance(block, tuple | list) and len(block) == 2
    if not pair or not all(size is None or (type(size) is int and size > 0) for size in block):
        raise ValueError(f"block must be (rows, columns), each a positive integer or None; got {block!r}")
    if format.scale is None:
        raise ValueError(f"block has no meaning for {format}, which has no scales")
    return replace(format, block=(block[0], block[1]))
