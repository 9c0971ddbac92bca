"""How a checkpoint stores one quantized matrix."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from mxtile.formats import Format
from mxtile.formats.elements import E8M0
from mxtile.models.schemes import packing
from mxtile.reference import codes as reference_codes
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, bits, check_tensor, dtype_of
from mxtile.tensor.parts import scales_shape
from mxtile.tensor.relayout import gather

# The tensors of a quantized matrix are named after its float weight, with these endings.
SHAPE = "_shape"
ZERO_POINT = "_zero_point"
COLUMN_GROUPS = "_g_idx"
SUFFIXES = (
    "_packed",
    "_blocks",
    "_scale",
    "_scales",
    "_scale_inv",
    "_scale_2",
    "_global_scale",
    ZERO_POINT,
    SHAPE,
    COLUMN_GROUPS,
)
# These take the place of ".weight" instead.
SCALE = ".scale"
INPUT_FACTORS = ".pre_quant_scale"  # The layer multiplies its inputs by these, one for each column.
LOW_RANK = ".svdquant_lora_b", ".svdquant_lora_a"  # Their product is added to the matrix.
SIBLINGS = SCALE, INPUT_FACTORS, *LOW_RANK

Parts = Mapping[str, torch.Tensor]  # by suffix


def part_name(weight: str, suffix: str) -> str:
    return weight.removesuffix(".weight") + suffix if suffix in SIBLINGS else weight + suffix


class Codes(Enum):
    """Arrangements of codes that mxtile reads and does not write."""

    ONE_PER_BYTE = auto()  # 4-bit integers as int8
    BIT_STREAM = auto()  # 6-bit codes, four to three bytes
    ROW_PAIRS = auto()  # 4-bit codes of two neighbouring rows in each byte
    UNROUNDED = auto()  # the float weight itself, to be rounded with the stored scales


@dataclass(frozen=True)
class Layout:
    """A format, and the suffix of each part."""

    format: Format
    codes: str = ""
    scales: str = "_scale"
    zero_points: str | None = None
    global_scale: str | None = None
    divides: bool = False  # values are divided by the global scale
    words: bool = False  # integers are offset to be positive and packed in int32, and "_shape" has the matrix's shape
    in_blocks: bool = False  # codes are [..., N, blocks, bytes]
    nibbles_dtype: torch.dtype = torch.uint8  # to write 4-bit codes as
    e8m0_dtype: torch.dtype = torch.uint8  # to write E8M0 scales as
    arrangement: Codes | None = None
    narrowed_to: int | None = None  # the bits of stored codes that are narrower than mxtile keeps them
    sideways: bool = False  # blocks run along N, which no kernel wants
    unused: str | None = None  # a part that only the producer's own kernels need

    @property
    def suffixes(self) -> set[str]:
        """The parts that a matrix must have."""
        parts = self.codes, self.scales, self.zero_points, self.global_scale, self.unused
        return {suffix for suffix in parts if suffix is not None}

    def takes(self, suffixes: Collection[str]) -> bool:
        """Return whether these are the parts of such a matrix."""
        optional = {SHAPE, ZERO_POINT, COLUMN_GROUPS, INPUT_FACTORS}
        if all(suffix in suffixes for suffix in LOW_RANK):
            optional.update(LOW_RANK)
        return self.suffixes <= set(suffixes) <= self.suffixes | optional

    def gives_floats(self, suffixes: Collection[str]) -> bool:
        """Return whether no format holds the values of a matrix with these parts."""
        return self.sideways or INPUT_FACTORS in suffixes or LOW_RANK[0] in suffixes

    @property
    def _width(self) -> int:
        return self.narrowed_to or self.format.element.bits

    def matrix_shape(self, codes: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the widest matrix whose codes have this shape, for tensors that no layer describes."""
        if len(codes) < 2 + self.in_blocks:
            raise ValueError(f"codes must be a matrix, got shape {list(codes)}")
        *leading, rows, columns = (*codes[:-2], codes[-2] * codes[-1]) if self.in_blocks else codes
        if self.arrangement is Codes.ROW_PAIRS:
            return *leading, 2 * rows, columns
        if self.words:
            return *leading, rows, columns * 32 // self._width
        if self.arrangement is Codes.BIT_STREAM or (self.arrangement is None and self._width == 4):
            return *leading, rows, columns * 8 // self._width
        return *leading, rows, columns

    def values(self, parts: Parts, shape: Sequence[int]) -> QuantizedTensor | torch.Tensor:
        """Return what the parts stand for: a quantized matrix, or float32 values if `gives_floats`."""
        if self.sideways:
            turned = {suffix: part.mT for suffix, part in parts.items()}
            upright = replace(self, sideways=False).decode(turned, (*shape[:-2], shape[-1], shape[-2]))
            return _floats(upright).mT.contiguous()
        q = self.decode(parts, shape)
        if not self.gives_floats(parts):
            return q
        weight = _floats(q)
        if LOW_RANK[0] in parts:
            tall, wide = (parts[suffix].float() for suffix in LOW_RANK)
            if tall.ndim != 2 or tall.shape[0] != shape[-2] or wide.shape != (tall.shape[1], shape[-1]):
                raise ValueError(f"its low-rank factors {list(tall.shape)} and {list(wide.shape)} do not fit it")
            weight += tall @ wide
        if (factors := parts.get(INPUT_FACTORS)) is not None:
            if factors.shape != (shape[-1],):
                raise ValueError(f"its pre_quant_scale must have shape {[shape[-1]]}, got {list(factors.shape)}")
            weight *= factors.float()
        return weight

    def decode(self, parts: Parts, shape: Sequence[int]) -> QuantizedTensor:
        """Return a matrix that must have this shape. Parts on the meta device are checked for shape and type alone."""
        self._check_values(parts, shape)
        is_unrounded = self.arrangement is Codes.UNROUNDED
        scales = self._per_block(parts[self.scales], shape)
        if is_unrounded and self.format.scale and self.format.scale.bits == 8 and scales.is_floating_point():
            scales = scales.to(dtype_of(self.format.scale))
        q = QuantizedTensor.from_parts(
            self._blank_codes(shape, scales.device) if is_unrounded else self._codes(parts[self.codes], shape),
            scales,
            self.format,
            zero_points=self._zero_points(parts[self.zero_points], shape) if self.zero_points else None,
            global_scale=self._global_scale(parts[self.global_scale], shape) if self.global_scale else None,
            shape=shape,
        )
        return self._rounded(q, parts) if is_unrounded else q

    def _check_values(self, parts: Parts, shape: Sequence[int]) -> None:
        """Refuse optional parts that say anything new."""
        if parts[self.codes].is_meta:
            return
        if SHAPE in parts and parts[SHAPE].flatten().tolist()[-2:] != list(shape[-2:]):
            raise ValueError(f"its shape must be {list(shape)}, got {parts[SHAPE].tolist()}")
        if ZERO_POINT in parts and not self.zero_points and self._zero_points(parts[ZERO_POINT], shape).float().any():
            raise ValueError("its zero points are not zero, although the config calls it symmetric")
        if (groups := parts.get(COLUMN_GROUPS)) is not None:
            in_order = torch.arange(shape[-1]) // (self.format.block[1] or shape[-1])
            is_in_order = groups.shape[-1:] == in_order.shape and bool((groups == in_order).all())
            if not is_in_order and not bool((groups == -1).all()):  # -1 marks an order that was never set
                raise ValueError("its weight_g_idx reorders the columns, which mxtile cannot read")

    def _codes(self, stored: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        element = self.format.element
        columns = shape[-1]
        if self.in_blocks and stored.ndim > 2:
            return stored.flatten(-2)
        if self.words and not self.narrowed_to:
            return packing.codes_from_words("rows of codes", stored, element.bits, columns)
        if self.words:
            return self._from_integers(packing.integers_from_words("rows of codes", stored, self._width, columns))
        if self.arrangement is Codes.ONE_PER_BYTE:
            check_tensor("codes", stored, [torch.int8])
            if not stored.is_meta and stored.numel() and not -8 <= stored.min() <= stored.max() <= 7:
                raise ValueError("its codes do not fit in 4 bits")
            return self._from_integers(stored)
        if self.arrangement is Codes.BIT_STREAM:
            return packing.codes_from_bytes("rows of codes", stored, self._width, columns)
        if self.arrangement is Codes.ROW_PAIRS:
            return gather(element, packing.nibbles_from_row_pairs("rows of codes", stored, columns))
        return stored

    def _from_integers(self, integers: torch.Tensor) -> torch.Tensor:
        element = self.format.element
        return gather(element, bits(integers) & (1 << element.bits) - 1)

    def _blank_codes(self, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        return torch.empty(*shape[:-1], self.format.element.items(shape[-1]), dtype=torch.uint8, device=device)

    def _rounded(self, q: QuantizedTensor, parts: Parts) -> QuantizedTensor:
        """Give `q` the codes that its producer's own compressor would, dividing in the stored types as that does."""
        weight = parts[self.codes]
        check_tensor("an uncompressed weight", weight, FLOATS)
        if weight.shape != q.shape:
            raise ValueError(f"it must have shape {list(q.shape)}, got {list(weight.shape)}")
        if weight.is_meta:
            return q
        height, width = q.format.extent(*q.shape[-2:])
        rows = torch.arange(q.shape[-2])[:, None] // height
        columns = torch.arange(q.shape[-1]) // width
        scales = q.scales if q.scales.dtype in FLOATS else q.scales.float()
        if self.global_scale:
            scales = scales / parts[self.global_scale].reshape(-1, *[1] * (scales.ndim - 1))
        steps = weight / scales[..., rows, columns]
        if q.zero_points is not None:
            steps += q.zero_points[..., rows, columns]
        codes = gather(q.format.element, reference_codes.encode(q.format.element, steps.float()))
        return QuantizedTensor(q.format, q.shape, codes, q.scales, q.zero_points, q.global_scale)

    def _per_block(self, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Checkpoints add and leave out axes of length one, and may have one scale for all of a layer's experts."""
        grid = scales_shape(self.format, shape)
        if self.format.block == (None, None) and tensor.numel() == 1:
            return tensor.reshape(()).expand(grid).contiguous()
        fits = [size for size in tensor.shape if size != 1] == [size for size in grid if size != 1]
        return tensor.reshape(grid) if fits else tensor

    def _zero_points(self, stored: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Integers in words have theirs in words too, but along N. Earlier checkpoints have them as plain int8."""
        if self.words and stored.dtype == torch.int32 and stored.ndim > 1:
            columns = packing.integers_from_words("columns of zero points", stored.mT, self._width, shape[-2])
            stored = columns.mT.contiguous()
        elif self.words and stored.dtype == torch.int32:
            raise ValueError(f"packed zero points must be a matrix, got shape {list(stored.shape)}")
        return self._per_block(stored, shape)

    def _global_scale(self, stored: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        if not stored.is_floating_point() or (len(shape) == 2 and stored.numel() != 1):
            raise ValueError(f"its global scale must be one float, got {list(stored.shape)} of {stored.dtype}")
        return stored.float().reciprocal() if self.divides else stored.float()

    def encode(self, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        """Do the inverse of `decode`, for a layout without an `arrangement`."""
        q = q.unpack()
        element = q.format.element
        has_one_scale = q.format.block == (None, None)
        parts = {}

        codes = q.codes
        if self.words:
            codes = packing.codes_to_words(codes, element.bits)
            parts[SHAPE] = torch.tensor(q.shape)
        elif self.in_blocks:
            codes = codes.unflatten(-1, (q.scales.shape[-1], -1))
        elif element.bits == 4:
            codes = codes.view(self.nibbles_dtype)
        parts[self.codes] = codes

        scales = q.scales
        if q.format.scale == E8M0:
            scales = scales.view(self.e8m0_dtype) if self.e8m0_dtype.itemsize == 1 else scales.to(self.e8m0_dtype)
        parts[self.scales] = scales.flatten(-2) if has_one_scale else scales

        if self.zero_points and q.zero_points is not None:
            columns = packing.codes_to_words(self._from_integers(q.zero_points.mT), element.bits)
            parts[self.zero_points] = q.zero_points.flatten(-2) if has_one_scale else columns.mT
        if self.global_scale and q.global_scale is not None:
            parts[self.global_scale] = (q.global_scale.reciprocal() if self.divides else q.global_scale).reshape(1)
        return parts


def _floats(q: QuantizedTensor) -> torch.Tensor:
    return torch.empty(q.shape, device="meta") if q.codes.is_meta else q.dequantize(torch.float32)
