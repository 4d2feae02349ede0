"""Sizes as the largest of some polynomials. A workspace is one, as it must hold its highest pile of buffers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tvm_rnn.compiler.linking.bare.polynomials import Polynomial

_MOST_OPTIONS = 32


@dataclass(frozen=True)
class Formula:
    options: Sequence[Polynomial]  # of which none is sure to cover another

    @staticmethod
    def of(value: int | str) -> "Formula":
        return Formula([Polynomial.of(value)])

    @property
    def value(self) -> int | None:
        return None if self.options[1:] else self.options[0].value

    @property
    def is_exact(self) -> bool:
        return all(option.is_exact for option in self.options)

    @property
    def is_natural(self) -> bool:
        return any(option.is_natural for option in self.options)

    def as_bound(self) -> "Formula":
        return Formula([replace(option, is_exact=False) for option in self.options])

    def __str__(self) -> str:
        return str(_joined(self.options))

    def __add__(self, other: "Formula") -> "Formula":
        few, many = sorted((self.options, other.options), key=len)
        few = few if len(few) * len(many) <= _MOST_OPTIONS else [_joined(few)]
        return _largest(a + b for a in many for b in few)

    def __sub__(self, other: "Formula") -> "Formula":
        return _largest(option - _joined(other.options) for option in self.options)

    def __neg__(self) -> "Formula":
        return Formula.of(0) - self

    def __mul__(self, other: "Formula") -> "Formula":
        factor = _joined(other.options)
        return _largest(option * factor for option in (self.options if factor.is_natural else [_joined(self.options)]))

    def __floordiv__(self, other: "Formula") -> "Formula":
        if (other.value or 0) < 0:
            return -self // -other
        options = self.options if other.value is not None else [_joined(self.options)]
        return _largest(option // _joined(other.options) for option in options)

    def larger(self, other: "Formula") -> "Formula":
        return _largest([*self.options, *other.options])

    def smaller(self, other: "Formula") -> "Formula":
        return Formula([_joined(self.options).smaller(_joined(other.options))])


def _largest(options: Iterable[Polynomial]) -> Formula:
    given = list(options)
    kept: list[Polynomial] = []
    for option in given:
        if not any(other.covers(option) for other in kept):
            kept = [*(other for other in kept if not option.covers(other)), option]
    found = Formula(kept if len(kept) <= _MOST_OPTIONS else [_joined(kept)])
    return found if all(option.is_exact for option in given) else found.as_bound()


def _joined(options: Sequence[Polynomial]) -> Polynomial:
    """As a balanced tree, which expands the least."""
    half = len(options) // 2
    return _joined(options[:half]).larger(_joined(options[half:])) if half else options[0]
