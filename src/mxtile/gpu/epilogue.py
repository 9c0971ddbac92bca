"""A product's epilogue. Its activation is an expression that a kernel can evaluate, found by applying it to symbols."""

from dataclasses import dataclass
from functools import cache

from mxtile.epilogue import Activation


@dataclass(frozen=True)
class Term:
    """An expression in an activation's inputs."""

    operation: str
    left: "Term | None" = None
    right: "Term | None" = None
    constant: float = 0.0


@dataclass(frozen=True)
class Epilogue:
    activation: Term | None = None
    gated: bool = False
    adjacent: bool = False  # gate and up alternate, instead of filling a half each
    accumulates: bool = False


@dataclass(frozen=True)
class _Symbol:
    term: Term

    def applied(self, operation: str, other: "_Symbol | float | None" = None) -> "_Symbol":
        if isinstance(other, int | float):
            other = _Symbol(Term("constant", constant=float(other)))
        return _Symbol(Term(operation, self.term, other.term if other else None))

    def __add__(self, other: "_Symbol | float") -> "_Symbol":
        return self.applied("add", other)

    def __mul__(self, other: "_Symbol | float") -> "_Symbol":
        return self.applied("multiply", other)


class _Math:
    def sigmoid(self, x: _Symbol, /) -> _Symbol:
        return x.applied("sigmoid")

    def tanh(self, x: _Symbol, /) -> _Symbol:
        return x.applied("tanh")

    def erf(self, x: _Symbol, /) -> _Symbol:
        return x.applied("erf")

    def clamp_max(self, x: _Symbol, limit: float, /) -> _Symbol:
        return x.applied("clamp_max", limit)

    def clamp_min(self, x: _Symbol, limit: float, /) -> _Symbol:
        return x.applied("clamp_min", limit)


@cache
def epilogue_of(activation: Activation | None, accumulates: bool = False) -> Epilogue:
    if activation is None:
        return Epilogue(accumulates=accumulates)
    parts = [_Symbol(Term(name)) for name in ("first", "second")[: 1 + activation.gated]]
    return Epilogue(activation.apply(_Math(), *parts).term, activation.gated, activation.pairs_adjacent, accumulates)
