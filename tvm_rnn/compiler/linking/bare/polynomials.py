"""Sizes as polynomials, which stay short however many buffers add to them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import gcd

LARGER = "TVM_RNN_LARGER"  # the header's macro
_LONGEST = 20_000  # characters that a maximum may expand to, before a looser bound takes its place

Product = tuple[str, ...]  # of C expressions that are never negative


class NoBoundError(Exception):
    """The arithmetic is not of a kind that a polynomial can follow."""


@dataclass(frozen=True)
class Polynomial:
    terms: Mapping[Product, int]
    is_exact: bool = True  # or else it is an upper bound

    @staticmethod
    def of(value: int | str) -> "Polynomial":
        return Polynomial({(value,): 1} if isinstance(value, str) else {(): value} if value else {})

    @property
    def value(self) -> int | None:
        return self.terms.get((), 0) if self.is_exact and not any(self.terms) else None

    @property
    def is_natural(self) -> bool:
        """Whether it is sure not to be negative."""
        return all(factor > 0 for factor in self.terms.values())

    def covers(self, other: "Polynomial") -> bool:
        """Whether it is sure not to be the smaller."""
        return all(self.terms.get(key, 0) >= other.terms.get(key, 0) for key in {*self.terms, *other.terms})

    def __str__(self) -> str:
        """As C, in 64 bits."""
        terms = (" * ".join([f"{factor}LL", *product]) for product, factor in sorted(self.terms.items()))
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return self._combined(other, lambda a, b: a + b)

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * Polynomial.of(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        if not (self.is_exact or other.is_natural) or not (other.is_exact or self.is_natural):
            raise NoBoundError
        terms: Counter[Product] = Counter()
        for first, a in self.terms.items():
            terms.update({tuple(sorted(first + second)): a * b for second, b in other.terms.items()})
        return Polynomial({product: n for product, n in terms.items() if n}, self.is_exact and other.is_exact)

    def __floordiv__(self, other: "Polynomial") -> "Polynomial":
        """C rounds towards zero, so what it divides is never negative."""
        if (divisor := other.value) is None and other.is_exact and self.is_natural and other.is_natural:
            return self._like(f"(({self}) / {LARGER}({other}, 1))")
        if divisor is None or divisor < 0:
            raise NoBoundError
        if not divisor:
            return Polynomial.of(0)  # as in entry.c
        varying = [factor for product, factor in self.terms.items() if product]
        if self.is_exact and varying and max(varying) < 0:
            return Polynomial.of(0) - (Polynomial.of(divisor - 1) - self) // other
        whole = {product: n // divisor for product, n in self.terms.items() if n // divisor}
        rest = {product: n % divisor for product, n in self.terms.items() if n % divisor}
        if not any(rest):
            return Polynomial(whole, self.is_exact)
        common = gcd(divisor, *(n for product, n in rest.items() if product))
        numerator = Polynomial({product: n // common for product, n in rest.items() if n // common})
        return Polynomial(whole) + self._like(f"(({numerator}) / {divisor // common})")

    def larger(self, other: "Polynomial") -> "Polynomial":
        found = self._extreme(other, f"{LARGER}({{}}, {{}})")
        if found is None:
            return self._combined(other, max)
        is_short = _expanded_length(str(found)) <= _LONGEST
        return found if is_short else replace(self._combined(other, max), is_exact=False)

    def smaller(self, other: "Polynomial") -> "Polynomial":
        return self._extreme(other, f"(-{LARGER}(-({{}}), -({{}})))") or self._combined(other, min)

    def _extreme(self, other: "Polynomial", choice: str) -> "Polynomial | None":
        """What the two share, and the `choice` between what is left of each. None if one is always the larger."""
        shared = self._combined(other, min)
        rests = [each._combined(shared, lambda own, both: own - both).terms for each in (self, other)]
        if not all(rests):
            return None
        common = gcd(*(factor for rest in rests for factor in rest.values()))
        reduced = (Polynomial({product: factor // common for product, factor in rest.items()}) for rest in rests)
        return shared + Polynomial.of(common) * Polynomial.of(choice.format(*reduced))

    def _like(self, text: str) -> "Polynomial":
        return replace(Polynomial.of(text), is_exact=self.is_exact)

    def _combined(self, other: "Polynomial", function: Callable[[int, int], int]) -> "Polynomial":
        terms = {key: function(self.terms.get(key, 0), other.terms.get(key, 0)) for key in {*self.terms, *other.terms}}
        return Polynomial({product: n for product, n in terms.items() if n}, self.is_exact and other.is_exact)


def _expanded_length(text: str) -> int:
    """The macro repeats its arguments, so nested ones grow exponentially."""
    copies, length = [1], 0
    for word in re.findall(rf"{LARGER}\(|.", text):
        length += copies[-1]
        if word == ")":
            copies.pop()
        elif word.endswith("("):
            copies.append(copies[-1] * (1 if word == "(" else 2))
    return length
