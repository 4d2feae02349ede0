"""x86-64, from SSE2 to AVX-512."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.schedules.backends.machine import SECOND_CACHE, Machine, as_bytes

if TYPE_CHECKING:
    from tvm_rnn.schedules.matmul.families import Family

UNSIGNED_OFFSET = 128


@dataclass(frozen=True)
class X86(Machine):
    @classmethod
    def of(cls, features: frozenset[str]) -> "X86":
        if {"avx512bw", "avx512vl"} <= features:
            return cls(16, 32, frozenset({"avx2", "round"} | ({"vnni"} if "avx512vnni" in features else set())))
        if "avx2" in features:
            return cls(8, 16, frozenset({"avx2", "round"} | ({"vnni"} if "avxvnni" in features else set())))
        return cls(4, 16, frozenset({"round"} if "sse4.2" in features else ()))

    def lanes_for(self, width: int) -> int:
        """AVX-512 also has the narrower vectors of AVX2, which waste less on small layers."""
        return min(self.lanes, 8) if width <= 8 else self.lanes

    def tile_registers(self, family: "Family", rows: int, vectors: int) -> int:
        """The float sums of blocks are touched so seldom that half of them may spill."""
        sums = rows * vectors
        return (sums * 3 // 2 + 1 if family.partial_registers else sums) + min(rows, vectors) + 1

    def usual_prefetch(self, family: "Family", size: int, is_one_row: bool) -> int:
        """The hardware stops at the end of each page, which shows only beyond the second cache."""
        return 4096 if size >= SECOND_CACHE else 0

    def usual_unroll(self, family: "Family", is_one_row: bool) -> int:
        return 4 if family.weight != family.x or (is_one_row and self.registers > 16) else 2


# The instructions of the int8 families. Each gives `total + dot(weight, *xs)` for one register of each.


def plain_dot(total: Expr, weight: Expr, x: Expr) -> Expr:
    def byte(words: Expr, index: int) -> Expr:
        return (words << (24 - 8 * index)) >> 24

    return sum((byte(x, index) * byte(weight, index) for index in range(4)), total)


def unsigned(words: np.ndarray) -> np.ndarray:
    """x86 multiplies unsigned bytes by signed ones."""
    return (words.view(np.uint8) + np.uint8(UNSIGNED_OFFSET)).view(words.dtype)


def vpdpbusd(total: Expr, weight: Expr, x: Expr) -> Expr:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.ty.dtype.lanes}"
    return tirx.call_llvm_pure_intrin(total.ty, name, total, as_bytes(weight), as_bytes(x))


def vpmaddubsw(total: Expr, weight: Expr, x: Expr, apart: bool = False) -> Expr:
    """It saturates the sum of two products. `apart` multiplies the even and the odd bytes in 16 bits instead."""
    lanes = total.ty.dtype.lanes
    of_bytes, of_words = {
        4: ("llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd"),
        8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
        16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    }[lanes]
    if apart:
        weights, xs = tirx.reinterpret(f"uint16x{2 * lanes}", weight), tirx.reinterpret(f"int16x{2 * lanes}", x)
        for shift in 8, 0:
            w, value = (tirx.RShift(tirx.LShift(v, _each(v, shift)), _each(v, 8)) for v in (weights, xs))
            total = _in_order(total + tirx.call_llvm_pure_intrin(total.ty, of_words, w, value))
        return total
    pairs = tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", of_bytes, as_bytes(weight), as_bytes(x))
    return _in_order(total + tirx.call_llvm_pure_intrin(total.ty, of_words, pairs, _each(pairs, 1)))


def _each(like: Expr, number: int) -> Expr:
    return tirx.Broadcast(tirx.const(number, str(like.ty.dtype).partition("x")[0]), like.ty.dtype.lanes)


def _in_order(total: Expr) -> Expr:
    """Costs no instruction. Without it LLVM regroups a chain of integer additions, and runs out of registers."""
    floats = tirx.reinterpret(f"float32x{total.ty.dtype.lanes}", total)
    return tirx.reinterpret(total.ty.dtype, tirx.call_llvm_pure_intrin(floats.ty, "llvm.arithmetic.fence", floats))
