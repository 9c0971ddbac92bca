"""Weights in the checkpoint layout to strips: a whole matrix for `pack()`, or one panel as a product needs it."""

from collections.abc import Callable

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, Variable, at, index, loop, sweep, when
from mxtile.cpu.jit.vector import BOOL, U8, U32, Value, minimum, where
from mxtile.cpu.kernels.microkernel import Prefetcher
from mxtile.cpu.kernels.pairing import FOLDED_FP4, fold_span
from mxtile.cpu.kernels.rows import Row, load
from mxtile.cpu.kernels.weights import largest_exponent
from mxtile.cpu.records import GROUP, Ahead, Panel, Rows, Strips
from mxtile.formats.elements import Minifloat
from mxtile.formats.strips import K_ALIGN, LINE, STRIP, Encoding


def pack(
    isa: Isa,
    encoding: Encoding,
    across: Encoding | None,
    source: Rows[Value],
    k: Value,
    start: Value,
    stop: Value,
    panel: Panel[Value],
    ahead: Ahead[Value],
) -> Value:
    """Pack values `start` to `stop` of rows of length `k`. Returns whether their scales fold.

    With `across`, the source is stored transposed, and that is the encoding of its stored rows. Otherwise `ahead`
    is prefetched meanwhile.
    """
    stop = (stop + K_ALIGN - 1) // K_ALIGN * K_ALIGN
    planes = [("codes", panel.codes, encoding.element.bits, 1)]
    if encoding.scale:
        planes.append(("scales", panel.scales, encoding.scale.bits, encoding.block))
    if encoding.zero_points:
        planes.append(("zeros", panel.zeros, 8, encoding.block))
    for name, target, bits, block in planes:
        items, first, last = index(1), index(0), index(0)
        if block:
            items, first, last = (k + block - 1) // block, start // block, (stop - 1) // block
        lines = first * bits // 32, last * bits // 32 + 1
        if across:
            _from_columns(_reader(isa, across, source, name, block), bits, items, lines, at(target), panel)
        else:
            locate, size = _locator(isa, encoding, source, name), (items * bits + 7) // 8
            _from_rows(isa, locate, size, lines, at(target), panel, ahead if name == "codes" else None)
    return _folds(encoding, panel, start, stop) if fold_span(encoding) else index(0)


def pack_strips(
    isa: Isa,
    encoding: Encoding,
    rows: Value,
    columns: Value,
    source: Rows[Value],
    target: Rows[Value],
    details: Pointer,
) -> None:
    """Pack whole rows, from the start of a strip, into the Strips that `details` describes.

    The target only counts rows: each `height` of them start a new strip.
    """
    strips: Strips[Value] = details.read(Strips)
    first = target.row // target.height * ((target.height + STRIP - 1) // STRIP) + target.row % target.height // STRIP
    for r in loop(0, rows, STRIP):
        strip = first + r // STRIP
        row = source.row + r
        codes, scales, zeros = (plane + strip * strips.stride for plane in (strips.codes, strips.scales, strips.zeros))
        panel = Panel(codes, scales, zeros, strips.stride, minimum(rows - r, STRIP))
        ahead = Ahead(source.codes + (row + STRIP) * source.stride, source.stride, source.stride, index(STRIP))
        folds = pack(isa, encoding, None, source._replace(row=row), columns, index(0), columns, panel, ahead)
        (at(strips.folds) + strip).store(folds.to(U8))


def _locator(isa: Isa, encoding: Encoding, source: Rows[Value], plane: str) -> Callable[[Value], Pointer]:
    address = {"codes": Row.address, "scales": Row.scale_address, "zeros": Row.zero_address}[plane]
    return lambda r: address(Row(isa, encoding, source, r), index(0))


def _from_rows(
    isa: Isa,
    locate: Callable[[Value], Pointer],
    size: Value,
    lines: tuple[Value, Value],
    target: Pointer,
    panel: Panel[Value],
    ahead: Ahead[Value] | None,
) -> None:
    """Transpose words, a square of registers at a time. Missing rows repeat the last one."""
    lanes, (first, last), columns = isa.lanes, lines, (panel.columns + STRIP - 1) // STRIP * STRIP
    whole = first + (minimum(size // 4, last) - minimum(size // 4, first)) // lanes * lanes
    each = lanes * lanes * 4 // LINE
    prefetcher = ahead and Prefetcher(ahead, (whole - first) * columns // STRIP + 1)
    for column in loop(0, columns, lanes):
        rows = [locate(minimum(column + i, panel.columns - 1)) for i in range(lanes)]
        out = target + column // STRIP * panel.stride + column % STRIP * 4
        for line in loop(first, whole, lanes):
            if prefetcher:
                prefetcher.advance(each)
            for j, words in enumerate(transposed([(row + line * 4).load(U32, lanes) for row in rows])):
                (out + line * LINE + j * LINE).store(words)
        for line in loop(whole, last, lanes):
            square = [load(isa, row + line * 4, U8, 4 * lanes, size - line * 4).view(U32) for row in rows]
            for j, words in enumerate(transposed(square)):
                with when(line + j < last):
                    (out + line * LINE + j * LINE).store(words)


def transposed(rows: list[Value]) -> list[Value]:
    """Swap each bit of the row index with the same bit of the lane index."""
    lanes, rows, bit = len(rows), list(rows), 1
    while bit < lanes:
        for i in range(lanes):
            if not i & bit:
                a, b = rows[i], rows[i + bit]
                rows[i] = a.shuffle((lanes + lane - bit if lane & bit else lane for lane in range(lanes)), b)
                rows[i + bit] = a.shuffle((lanes + lane if lane & bit else lane + bit for lane in range(lanes)), b)
        bit *= 2
    return rows


_Reader = Callable[[Value, Value, Value | None], Value]


def _reader(isa: Isa, across: Encoding, source: Rows[Value], plane: str, block: int) -> _Reader:
    readers: dict[str, Callable[..., Value]] = {"codes": Row.codes, "scales": Row.scale_codes, "zeros": Row.zero_codes}
    read = readers[plane]
    return lambda item, column, count: read(Row(isa, across, source, item * block), column, count).to(U32).splat(STRIP)


def _from_columns(
    read: _Reader, bits: int, items: Value, lines: tuple[Value, Value], target: Pointer, panel: Panel[Value]
) -> None:
    """Merge consecutive stored rows into words."""
    for line in loop(*lines):

        def strip(column: Value, count: Value | None, line: Value = line) -> None:
            word = U32(0, STRIP)
            for j in range(32 // bits):
                item = line * (32 // bits) + j
                word |= where(item < items, read(minimum(item, items - 1), column, count), 0) << j * bits
            (target + column // STRIP * panel.stride + line * LINE).store(word)

        sweep(0, panel.columns, STRIP, strip)


def _folds(encoding: Encoding, panel: Panel[Value], start: Value, stop: Value) -> Value:
    """Whether all codes are finite, and each block's scale is in range of its group's or its codes are all zero."""
    element = encoding.element
    assert isinstance(element, Minifloat)
    each, lines = 0xFFFFFFFF // ((1 << element.bits) - 1), element.bits  # a 1 in each code; lines in a block
    magnitudes, finite = ((1 << element.sign_bit) - 1) * each, element.values.index(element.max)
    lost = Variable(U32(0, STRIP))
    for strip in loop(0, (panel.columns + STRIP - 1) // STRIP):
        codes, scales = at(panel.codes) + strip * panel.stride, at(panel.scales) + strip * panel.stride
        for group in loop(start, stop, GROUP):
            exponents = (scales + group // GROUP * LINE).load(U32, STRIP)
            below = largest_exponent(exponents).view(U8) - exponents.view(U8)
            far = below.generic("usub.sat", fold_span(encoding)).view(U32)
            if element.bits == 4:
                least, most = (U8(limit, 4 * STRIP) for limit in FOLDED_FP4)
                far |= least.generic("usub.sat", exponents.view(U8)).view(U32)
                lost.value |= exponents.view(U8).generic("usub.sat", most).view(U32)
            with when(far.reduce("or") > 0 if element.specials == "none" else BOOL(1)):
                for k in loop(group, minimum(group + GROUP, stop), 32):
                    largest = where((far >> (k % GROUP // 4).to(U32) & 255) > 0, U32(0), finite * each).view(U8)
                    for j in range(lines):
                        words = (codes + (k // 32 * lines + j) * LINE).load(U32, STRIP) & magnitudes
                        lost.value |= words.view(U8).generic("usub.sat", largest).view(U32)
    return lost.value.reduce("or").equals(0)
