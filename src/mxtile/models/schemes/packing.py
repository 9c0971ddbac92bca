"""The ways that checkpoints pack narrow codes into bytes and words."""

import torch
import torch.nn.functional as F

from mxtile.formats.strips import ceil_div
from mxtile.tensor.dtypes import bits


def _check(name: str, tensor: torch.Tensor, dtype: torch.dtype, length: int) -> None:
    if tensor.dtype != dtype or tensor.ndim < 2 or not tensor.numel() or tensor.shape[-1] != length:
        kind = str(dtype).removeprefix("torch.")
        raise ValueError(f"{name} must be {length} {kind} long, got {list(tensor.shape)} of {tensor.dtype}")


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(torch.uint8).view(*tensor.shape[:-1], -1)


def _fields(stream: torch.Tensor, width: int, count: int) -> torch.Tensor:
    """Cut rows of bytes into `count` fields of `width` bits, the first in the lowest bits. Each gets a byte."""
    start = torch.arange(count, device=stream.device) * width
    padded = F.pad(stream, (0, 1))
    both_bytes = padded[..., start // 8].int() | padded[..., start // 8 + 1].int() << 8
    return (both_bytes >> (start % 8).int() & (1 << width) - 1).to(torch.uint8)


def _sign_bits(width: int) -> int:
    """Flipping these bits of a byte turns offset integers into two's complement, and back."""
    return 0x88 if width == 4 else 0x80


def codes_from_words(name: str, words: torch.Tensor, width: int, count: int) -> torch.Tensor:
    """Return mxtile's bytes for rows of 4-bit or 8-bit integers that are offset to be positive and packed in int32."""
    _check(name, words, torch.int32, ceil_div(count * width, 32))
    return _bytes_of(words)[..., : ceil_div(count * width, 8)] ^ _sign_bits(width)


def codes_to_words(codes: torch.Tensor, width: int) -> torch.Tensor:
    """Do the inverse of `codes_from_words`."""
    padded = F.pad(bits(codes) ^ _sign_bits(width), (0, -codes.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(*codes.shape[:-1], -1)


def integers_from_words(name: str, words: torch.Tensor, width: int, count: int) -> torch.Tensor:
    """Return the int8 values of rows of offset integers in int32, for any width of up to 8 bits."""
    _check(name, words, torch.int32, ceil_div(count * width, 32))
    return (_fields(_bytes_of(words), width, count) - (1 << width - 1)).view(torch.int8)


def codes_from_bytes(name: str, stream: torch.Tensor, width: int, count: int) -> torch.Tensor:
    """Return one code to a byte, for rows whose codes follow each other without padding."""
    _check(name, stream, torch.uint8, ceil_div(count * width, 8))
    return _fields(stream, width, count)


def nibbles_from_row_pairs(name: str, pairs: torch.Tensor, columns: int) -> torch.Tensor:
    """Return one code to a byte, for a matrix whose bytes hold an even row's code low and the next row's high."""
    _check(name, pairs, torch.uint8, columns)
    return torch.stack([pairs & 15, pairs >> 4], -2).flatten(-3, -2)
