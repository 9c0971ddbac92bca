"""Every operator, format and interface against its roofline and its peers.

The rest of the grid (layer, tokens, routing, threads) is too large to cross with those, so each row draws its own
from shuffled decks. Another seed visits other corners.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F

import mxtile
from mxtile.bench import load, moe, startup, workload
from mxtile.bench.race import Case, Timer, cycling
from mxtile.bench.workload import LAYERS, Layer, Sizes, arithmetic, copies, peer_type, varied
from mxtile.formats.presets import AUTO_INT8

T = TypeVar("T")
Engines = Callable[[str], moe.Peers]
OPERATORS = ("moe", "linear", "matmul", "grouped_matmul", "conversions", "load", "first_call")
TOKENS = (1, 2, 3, 5, 16, 33, 100, 512, 2048, 4096)
_MOST_OPERATIONS, _MOST_WEIGHTS = 1.2e11, 7e8  # in a row, so that each takes seconds and its peer fits in memory


class _Deck(Generic[T]):
    def __init__(self, rng: random.Random, cards: Sequence[T]) -> None:
        self.rng, self.cards, self.left = rng, cards, list[T]()

    def draw(self, fits: Callable[[T], bool] = lambda _: True) -> T:
        if not any(map(fits, self.left)):
            self.left += self.rng.sample(self.cards, len(self.cards))
        card = next(filter(fits, self.left))
        self.left.remove(card)
        return card


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)


class Sweep:
    def __init__(self, seed: int, engines: Engines) -> None:
        self.rng, self.engines, self.all_threads = random.Random(seed), engines, torch.get_num_threads()
        self.layers, self.tokens = _Deck(self.rng, [*LAYERS, "", "", ""]), _Deck(self.rng, TOKENS)
        self.skews, self.threads = _Deck(self.rng, (False, True)), _Deck(self.rng, (1, self.all_threads))

    def cases(self, operators: Sequence[str], formats: Sequence[str]) -> Iterator[Case]:
        try:
            for operator in operators:
                for format in formats:
                    torch.set_num_threads(threads := self.threads.draw())
                    torch.compiler.reset()
                    for case in getattr(self, f"_{operator}")(format, self._sizes()):
                        case.name += f", {threads} thread{'s' * (threads > 1)}"
                        yield case
        finally:
            torch.set_num_threads(self.all_threads)

    def _sizes(self) -> Sizes:
        """A real layer with no more experts than memory allows, or an awkward one."""
        awkward = Sizes(*(self.rng.randint(*bounds) for bounds in ((500, 5000), (300, 3000), (5, 70), (1, 5))))
        hidden, inter, experts, top_k = LAYERS.get(self.layers.draw(), awkward)
        return Sizes(hidden, inter, max(top_k, min(experts, int(_MOST_WEIGHTS / (3 * hidden * inter)))), top_k)

    def _rows(self, operations_each: int) -> int:
        return self.tokens.draw(lambda rows: rows * operations_each <= _MOST_OPERATIONS)

    def _moe(self, format: str, sizes: Sizes) -> Iterator[Case]:
        interfaces = {"module": lambda layer: layer, "function": workload.as_function, "torch.compile": _compiled}
        if find_spec("transformers"):
            from mxtile.bench.in_transformers import moe_block

            interfaces["transformers"] = partial(moe_block, sizes=sizes)
        name, peers = ",".join(map(str, sizes)), {} if sizes.hidden % 32 or sizes.inter % 32 else self.engines(format)
        with moe.Field(Layer(name, format), peers) as field:
            for interface, wrap in interfaces.items():
                skewed = interface != "transformers" and self.skews.draw()
                case = field.case(self._rows(field.layer.operations(1)), skewed, wrap)
                case.name = f"moe {interface}, {case.name}" + ", skewed" * skewed
                yield case

    def _dense(
        self, operator: str, format: str, sizes: Sizes, interfaces: dict[str, Callable[[Any], Any]]
    ) -> Iterator[Case]:
        """An interface turns weights into a function of the inputs."""
        n, k = self.rng.choice([(2 * sizes.inter, sizes.hidden), (sizes.hidden, sizes.inter)])
        values = torch.randn(n, k).bfloat16()
        w = mxtile.quantize(values, format)
        packed = copies(w)
        for interface, wrap in interfaces.items():
            x = torch.randn(rows := self._rows(2 * n * k), k).bfloat16()
            plain = copies(values.to(peer_type(format, rows)))
            ours = cycling(partial(_apply, _inputs(x, w) if operator == "matmul" else x), [*map(wrap, packed)])
            contenders = {"mxtile": ours, "PyTorch": cycling(partial(F.linear, x.to(plain[0].dtype)), plain)}
            name = f"{operator} {interface}, {format} {rows}×{n}×{k}"
            yield Case(name, contenders, 2 * rows * n * k, arithmetic(format), w.nbytes)

    def _linear(self, format: str, sizes: Sizes) -> Iterator[Case]:
        interfaces: dict[str, Callable[[Any], Any]] = {
            "module": mxtile.nn.Linear,
            "function": lambda w: partial(mxtile.linear, w=w),
            "torch.compile": lambda w: _compiled(mxtile.nn.Linear(w)),
        }
        if find_spec("transformers"):
            from mxtile.bench.in_transformers import linear

            interfaces["transformers"] = linear
        return self._dense("linear", format, sizes, interfaces)

    def _matmul(self, format: str, sizes: Sizes) -> Iterator[Case]:
        def times(function: Callable[..., Any], w: mxtile.QuantizedTensor) -> Callable[[Any], Any]:
            return partial(function, b=w.mT, out_dtype=torch.bfloat16)

        functions = {"function": mxtile.matmul, "torch.compile": _compiled(mxtile.matmul)}
        return self._dense("matmul", format, sizes, {name: partial(times, f) for name, f in functions.items()})

    def _grouped_matmul(self, format: str, sizes: Sizes) -> Iterator[Case]:
        layer = Layer(",".join(map(str, sizes)), format)
        w = layer.gate_up
        packed = [varied(w, range(sizes.experts)).pack() for _ in range(2 * layer.copies)]
        for interface, f in (("function", mxtile.grouped_matmul), ("torch.compile", _compiled(mxtile.grouped_matmul))):
            tokens, skewed = self._rows(2 * sizes.top_k * w.numel()), self.skews.draw()
            counts = layer.batches(tokens, skewed)[0][1].flatten().bincount(minlength=sizes.experts)
            x = torch.randn(tokens * sizes.top_k, sizes.hidden).bfloat16()
            plain = packed[0].dequantize(peer_type(format, len(x) / sizes.experts))
            ours = partial(f, _inputs(x, w), counts=counts, activation=mxtile.SwiGLU(), out_dtype=torch.bfloat16)
            peer = partial(_grouped_in_pytorch, x.to(plain.dtype).split(counts.tolist()))
            name = f"grouped_matmul {interface}, {format} {sizes.experts} groups, {len(x)}×{len(w)}×{sizes.hidden}"
            contenders = {"mxtile": cycling(ours, packed), "PyTorch": cycling(peer, [plain])}
            used = w.nbytes * int(counts.count_nonzero())
            yield Case(name + ", skewed" * skewed, contenders, 2 * len(x) * w.numel(), arithmetic(format), used)

    def _conversions(self, format: str, sizes: Sizes) -> Iterator[Case]:
        """Their roofline is the time to read as many bytes as they read and write."""
        if not mxtile.get_format(format).scale:
            return
        values = torch.randn(2 * sizes.inter, sizes.hidden).bfloat16()
        q, inputs = mxtile.quantize(values, format), copies(values)
        parts = [each.unpack() for each in copies(q)]
        work: dict[str, tuple[Callable[[Any], Any], list[Any], int]] = {
            "quantize": (lambda x: mxtile.quantize(x, format), inputs, values.nbytes + q.nbytes),
            "dequantize": (lambda w: w.dequantize(torch.bfloat16), parts, values.nbytes + q.nbytes),
        }
        if sizes.hidden % 2 == 0:
            swiglu = partial(mxtile.dequant_swiglu, out_format=format)
            work["dequant_swiglu"] = swiglu, inputs, values.nbytes + q.nbytes // 2
        shape = f"{format} {len(values)}×{sizes.hidden}"
        for operator, (function, operands, moved) in work.items():
            interface, wrap = self.rng.choice([("function", lambda f: f), ("torch.compile", _compiled)])
            contenders: dict[str, Timer] = {"mxtile": cycling(wrap(function), operands)}
            yield Case(f"{operator} {interface}, {shape}", contenders, bytes=moved)
        yield Case(f"pack, {shape}", {"mxtile": cycling(mxtile.QuantizedTensor.pack, parts)}, bytes=2 * q.nbytes)

    def _load(self, format: str, sizes: Sizes) -> Iterator[Case]:
        if find_spec("transformers"):  # with fewer experts, since a round loads them three times
            yield from load.cases(format, sizes._replace(experts=max(sizes.top_k, sizes.experts // 4)))

    def _first_call(self, format: str, _: Sizes) -> Iterator[Case]:
        return startup.cases(format)


def _apply(x: Any, function: Callable[[Any], Any]) -> Any:
    return function(x)


def _inputs(x: torch.Tensor, w: mxtile.QuantizedTensor) -> Any:
    """For operators that do not quantize their inputs, the format that `linear` would choose."""
    return mxtile.quantize(x, AUTO_INT8) if w.format.element.unit else x


def _grouped_in_pytorch(groups: Sequence[torch.Tensor], w: torch.Tensor) -> torch.Tensor:
    gate, up = torch.cat([F.linear(x, matrix) for x, matrix in zip(groups, w) if len(x)]).chunk(2, -1)
    return F.silu(gate) * up
