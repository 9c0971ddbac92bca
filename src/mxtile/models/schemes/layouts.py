"""How a checkpoint stores one quantized matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
import torch.nn.functional as F

from mxtile.formats import Format
from mxtile.formats.elements import E8M0
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import bits
from mxtile.tensor.parts import scales_shape
from mxtile.tensor.relayout import gather, spread

# The tensors of a quantized matrix are named after its float weight, with these endings.
SUFFIXES = (
    "_packed",
    "_blocks",
    "_scale",
    "_scales",
    "_scale_inv",
    "_scale_2",
    "_global_scale",
    "_zero_point",
    "_shape",
)
SCALE = ".scale"  # except this one, which takes the place of ".weight"


def part_name(weight: str, suffix: str) -> str:
    return weight.removesuffix(".weight") + suffix if suffix == SCALE else weight + suffix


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

    @property
    def suffixes(self) -> set[str]:
        parts = self.codes, self.scales, self.zero_points, self.global_scale, "_shape" if self.words else None
        return {suffix for suffix in parts if suffix is not None}

    @property
    def _offset(self) -> int:
        """Flipping these bits of a byte turns offset integers into two's complement, and back."""
        return 0x88 if self.format.element.bits == 4 else 0x80

    def _from_words(self, name: str, words: torch.Tensor, count: int) -> torch.Tensor:
        size = self.format.element.size(count)
        if words.dtype != torch.int32 or words.shape[-1] != -(-size // 4):
            raise ValueError(f"{name} must be {-(-size // 4)} int32 long, got {list(words.shape)} of {words.dtype}")
        return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)[..., :size] ^ self._offset

    def _to_words(self, codes: torch.Tensor) -> torch.Tensor:
        padded = F.pad(bits(codes) ^ self._offset, (0, -codes.shape[-1] % 4))
        return padded.flatten().view(torch.int32).view(*codes.shape[:-1], -1)

    def _per_block(self, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Checkpoints may leave out the axes that one scale spans."""
        grid = scales_shape(self.format, shape)
        spans = self.format.block[1] is None and tensor.ndim < len(grid) and tensor.numel() == prod(grid)
        return tensor.reshape(grid) if spans else tensor

    def decode(self, parts: Mapping[str, torch.Tensor], shape: Sequence[int]) -> QuantizedTensor:
        """A matrix that must have this shape, from its parts by suffix."""
        element, codes = self.format.element, parts[self.codes]
        zero_points = parts[self.zero_points] if self.zero_points else None
        for part in (codes, zero_points) if self.words else ():
            if part is not None and part.dtype == torch.int32 and (part.ndim < 2 or not part.numel()):
                raise ValueError(f"packed integers must be a matrix that is not empty, got shape {list(part.shape)}")
        if self.in_blocks and codes.ndim > 2:
            codes = codes.flatten(-2)
        if self.words:
            stated = parts["_shape"]
            if not stated.is_meta and stated.flatten().tolist()[-2:] != list(shape[-2:]):
                raise ValueError(f"its shape must be {list(shape)}, got {stated.tolist()}")
            codes = self._from_words("rows of codes", codes, shape[-1])
        if zero_points is not None and zero_points.dtype == torch.int32 and self.words:
            signed = spread(element, self._from_words("columns of zero points", zero_points.mT, shape[-2]), shape[-2])
            zero_points = ((signed << (8 - element.bits)).view(torch.int8) >> (8 - element.bits)).mT.contiguous()
        scale = parts[self.global_scale] if self.global_scale else None
        if scale is not None:
            if not scale.is_floating_point() or (len(shape) == 2 and scale.numel() != 1):
                raise ValueError(f"its global scale must be one float, got {list(scale.shape)} of {scale.dtype}")
            scale = scale.float()
        return QuantizedTensor.from_parts(
            codes,
            self._per_block(parts[self.scales], shape),
            self.format,
            zero_points=None if zero_points is None else self._per_block(zero_points, shape),
            global_scale=scale.reciprocal() if scale is not None and self.divides else scale,
            shape=shape,
        )

    def encode(self, q: QuantizedTensor) -> dict[str, torch.Tensor]:
        """The inverse of `decode`."""
        q = q.unpack()
        element, codes, scales, whole = q.format.element, q.codes, q.scales, q.format.block == (None, None)
        parts = {}
        if self.words:
            codes, parts["_shape"] = self._to_words(codes), torch.tensor(q.shape)
        elif self.in_blocks:
            codes = codes.unflatten(-1, (scales.shape[-1], -1))
        elif element.bits == 4:
            codes = codes.view(self.nibbles_dtype)
        if q.format.scale == E8M0:
            scales = scales.view(self.e8m0_dtype) if self.e8m0_dtype.itemsize == 1 else scales.to(self.e8m0_dtype)
        parts |= {self.codes: codes, self.scales: scales.flatten(-2) if whole else scales}
        if self.zero_points and q.zero_points is not None:
            columns = gather(element, bits(q.zero_points).mT & ((1 << element.bits) - 1))
            parts[self.zero_points] = q.zero_points.flatten(-2) if whole else self._to_words(columns).mT
        if self.global_scale and q.global_scale is not None:
            parts[self.global_scale] = (q.global_scale.reciprocal() if self.divides else q.global_scale).reshape(1)
        return parts
