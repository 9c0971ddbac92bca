"""Activations that a product applies to its accumulators. Each is written once, over the arithmetic of any back end."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol


class Math(Protocol):
    """The functions a back end supplies, beside its operators. All of them keep NaN."""

    def sigmoid(self, x: Any, /) -> Any: ...
    def tanh(self, x: Any, /) -> Any: ...
    def erf(self, x: Any, /) -> Any: ...
    def clamp_max(self, x: Any, limit: float, /) -> Any: ...
    def clamp_min(self, x: Any, limit: float, /) -> Any: ...


@dataclass(frozen=True)
class Activation:
    """A function of a product's columns. A gated one halves their number."""

    gated: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for field in fields(self):
            value, name = getattr(self, field.name), f"{type(self).__name__}'s {field.name}"
            if field.type is bool:
                if not isinstance(value, bool):
                    raise TypeError(f"{name} must be True or False, got {value!r}")
            elif value is not None or field.default is not None:
                if not isinstance(value, int | float) or not abs(value) < 2.0**127:
                    raise ValueError(f"{name} must be a finite number, got {value!r}")
                if field.default is None and value <= 0:
                    raise ValueError(f"{name} must be positive or None, got {value!r}")
                object.__setattr__(self, field.name, float(value))

    @property
    def pairs_adjacent(self) -> bool:
        return getattr(self, "interleaved", False)

    @property
    def halves(self) -> int:
        """2 if it pairs the first half of the columns with the second."""
        return 2 if self.gated and not self.pairs_adjacent else 1

    def apply(self, m: Math, *parts: Any) -> Any:
        """`parts` are the columns, or for a gated activation their two halves (or their even and odd ones)."""
        raise NotImplementedError


@dataclass(frozen=True)
class SwiGLU(Activation):
    """g·sigmoid(alpha·g)·(u + up_offset), after capping g from above and clamping u at `limit`.

    `interleaved` takes g and u from alternate columns instead of halves, and `gate_first=False` swaps them.
    `limit_after` caps g·sigmoid(alpha·g) instead of g. `soft_limit` replaces the factor g by c·tanh(g/c), leaving
    the sigmoid's argument as it is, and `soft_up_limit` does the same to u.
    """

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    gate_first: bool = True
    limit_after: bool = False
    soft_limit: float | None = None
    soft_up_limit: float | None = None

    def apply(self, m: Math, *parts: Any) -> Any:
        gate, up = parts if self.gate_first else parts[::-1]
        if self.limit is not None:
            up = m.clamp_min(m.clamp_max(up, self.limit), -self.limit)
            if not self.limit_after:
                gate = m.clamp_max(gate, self.limit)
        gate = _soft_cap(m, gate, self.soft_limit) * m.sigmoid(gate * self.alpha)
        if self.limit is not None and self.limit_after:
            gate = m.clamp_max(gate, self.limit)
        up = _soft_cap(m, up, self.soft_up_limit)
        return gate * (up + self.up_offset if self.up_offset else up)


def _soft_cap(m: Math, x: Any, cap: float | None) -> Any:
    return x if cap is None else m.tanh(x * (1 / cap)) * cap


@dataclass(frozen=True)
class GeGLU(Activation):
    """gelu(g)·u. `approximate` takes GELU's tanh form."""

    approximate: bool = False
    interleaved: bool = False
    gate_first: bool = True

    def apply(self, m: Math, *parts: Any) -> Any:
        gate, up = parts if self.gate_first else parts[::-1]
        if self.approximate:
            return gate * m.sigmoid((gate + gate * gate * gate * 0.044715) * math.sqrt(8 / math.pi)) * up
        return gate * 0.5 * (m.erf(gate * math.sqrt(0.5)) + 1.0) * up


@dataclass(frozen=True)
class ReLU2(Activation):
    """max(x, 0)², without a gate."""

    gated: ClassVar[bool] = False

    def apply(self, m: Math, *parts: Any) -> Any:
        positive = m.clamp_min(parts[0], 0.0)
        return positive * positive
