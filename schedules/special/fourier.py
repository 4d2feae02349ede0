"""A fast Fourier transform, one frame at a time, with vectors along the frame so that a single one is fast too.

Stockham's passes go to and fro between two buffers. They read in order and need no reversal of bits. Real and imaginary
parts lie apart there, so that a complex product needs no shuffles.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr

from tvm_rnn.ops.fourier import Fourier
from tvm_rnn.schedules.backends.machine import Machine
from tvm_rnn.schedules.routine import Arena, Functions, Index, Kernel, Pointer, Routine, Signature, ceil_div, smaller
from tvm_rnn.schedules.settings import Settings

# Fours go first: the earliest passes shuffle their results, which is cheapest in fours. A butterfly's code grows with
# the square of its radix, so larger primes are left to Bluestein.
_RADICES = (4, 3, 5, 7, 11, 13, 2)


def _kept(routine: Routine, value: Expr) -> Expr:
    routine.emit(tirx.Bind(name := tirx.Var("value", value.ty), value))
    return name


def _place(pointer: Pointer, lanes: int) -> tuple[tirx.Var, list[Expr]]:
    buffer = tirx.decl_buffer((lanes,), pointer.dtype, "vector", layout=None)
    pointer.routine.emit(tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, pointer.address)))
    return buffer, [tirx.Ramp(0, 1, lanes) if lanes > 1 else 0]


def _load(pointer: Pointer, lanes: int) -> Expr:
    return _kept(pointer.routine, tirx.BufferLoad(*_place(pointer, lanes)))


def _store(pointer: Pointer, vectors: Sequence[Expr], lanes: int, run: int = 1) -> None:
    """Takes `run` lanes of each vector in turn."""
    order = np.arange(len(vectors) * lanes).reshape(len(vectors), -1, run).swapaxes(0, 1).ravel().tolist()
    buffer, position = _place(pointer, len(order))
    value = tirx.Shuffle(list(vectors), order) if vectors[1:] else vectors[0]
    pointer.routine.emit(tirx.BufferStore(buffer, value, position))


def _spread(value: Expr, lanes: int) -> Expr:
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


@dataclass(frozen=True)
class _Complex:
    """A vector of complex numbers."""

    real: Expr
    imag: Expr

    def __add__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "_Complex") -> "_Complex":
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return _Complex(a * c - b * d, a * d + b * c)

    def each(self, function: Callable[[Expr], Expr]) -> "_Complex":
        return _Complex(function(self.real), function(self.imag))

    def turned(self, other: "_Complex") -> list["_Complex"]:
        """This one minus i times the other, and plus that."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return [_Complex(a + d, b - c), _Complex(a - d, b + c)]


class _Array(NamedTuple):
    real: Pointer
    imag: Pointer

    def load(self, at: Index, lanes: int) -> _Complex:
        return _Complex(_load(self.real + at, lanes), _load(self.imag + at, lanes))

    def store(self, at: Index, values: Sequence[_Complex], lanes: int, run: int = 1) -> None:
        _store(self.real + at, [value.real for value in values], lanes, run)
        _store(self.imag + at, [value.imag for value in values], lanes, run)


def _radices(length: int) -> list[int] | None:
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _padded(length: int) -> int:
    """The length that the passes work on. Bluestein's convolution must not wrap round."""
    if _radices(length) is not None:
        return length
    return min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5))


def _roots(powers: np.ndarray, order: int) -> np.ndarray:
    """Of unity. Those on the axes are exact."""
    roots = np.exp(2j * np.pi * (powers % order) / order)
    return np.where(4 * powers % order == 0, roots.round(), roots)


class _Frame:
    """Writes the steps of one transform. Each reads `here` and fills the other buffer, and the two change roles."""

    def __init__(self, routine: Routine, constants: Pointer, scratch: Pointer, room: int, machine: Machine) -> None:
        self.routine, self.dtype = routine, scratch.dtype
        self.lanes = machine.lanes * 4 // np.dtype(self.dtype).itemsize
        self.constants, self.scratch, self._tables = Arena.on(machine), Arena.on(machine), constants
        starts = [self.scratch.reserve(room * np.dtype(self.dtype).itemsize) for _ in range(4)]
        parts = [(scratch.view("uint8") + start).view(self.dtype) for start in starts]
        self.here, self._there = _Array(*parts[:2]), _Array(*parts[2:])

    def number(self, value: float, lanes: int) -> Expr:
        return _spread(tirx.const(value, self.dtype), lanes)

    def scaled(self, x: _Complex, factor: float, lanes: int) -> _Complex:
        return x if factor == 1 else x.each(lambda part: part * self.number(factor, lanes))

    @contextmanager
    def vectors(self, count: int, most: int | None = None) -> Iterator[tuple[Index, int]]:
        """The last vector overlaps the one before, so no count needs a tail."""
        lanes = min(count, most or self.lanes)
        with self.routine.loop(ceil_div(count, lanes)) as number:
            yield self.routine.let(smaller(number * lanes, count - lanes) if count % lanes else number * lanes), lanes

    def fill(self, count: int, values: Callable[[Index, int], _Complex]) -> None:
        with self.vectors(count) as (at, lanes):
            self._there.store(at, [values(at, lanes)], lanes)
        self.here, self._there = self._there, self.here

    def transform(self, length: int, sign: int) -> None:
        """With this sign in the exponent, and no division."""
        if (radices := _radices(length)) is None:
            self._bluestein(length, sign)
        else:
            for number, radix in enumerate(radices):
                self._pass(length, radix, math.prod(radices[:number]), sign)

    def untangle(self, half: int, count: int, sign: int) -> None:
        """Between one side of a real signal's spectrum, and the spectrum of its samples paired as complex numbers."""
        turn = sign * 1j * _roots(sign * np.arange(count), 2 * half)
        own, mirrored = self._table((1 + turn) / 2), self._table((1 - turn) / 2)

        def values(at: Index, lanes: int) -> _Complex:
            other = self.here.load(half - at - (lanes - 1), lanes)
            if lanes > 1:
                other = other.each(lambda part: _kept(self.routine, tirx.Shuffle([part], list(range(lanes))[::-1])))
            conjugate = _Complex(other.real, other.imag * self.number(-1, lanes))
            return self.here.load(at, lanes) * own.load(at, lanes) + conjugate * mirrored.load(at, lanes)

        self.fill(count, values)

    def _table(self, values: np.ndarray) -> _Array:
        starts = (self.constants.store(part.astype(self.dtype).ravel()) for part in (values.real, values.imag))
        return _Array(*((self._tables + start).view(self.dtype) for start in starts))

    def _multiply(self, factors: np.ndarray) -> None:
        table = self._table(factors)
        self.fill(len(factors), lambda at, lanes: self.here.load(at, lanes) * table.load(at, lanes))

    def _bluestein(self, length: int, sign: int) -> None:
        """A transform of any length is a convolution with a chirp, which transforms of a better length give."""
        padded, chirp = _padded(length), _roots(sign * np.arange(length, dtype=np.int64) ** 2, 2 * length)
        response = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
        self._multiply(chirp)
        for part in self.here:
            self.routine.clear(part + length, padded - length)
        self.transform(padded, -1)
        self._multiply(np.fft.fft(response) / padded)
        self.transform(padded, 1)
        self._multiply(chirp)

    def _pass(self, length: int, radix: int, run: int, sign: int) -> None:
        """Splits each of `run` interleaved transforms into `radix` shorter ones.

        A run of neighbours shares its twiddles. While runs are short, a vector takes several, to be sorted when stored.
        """
        runs = length // run // radix
        together = min(runs, max(1, self.lanes // run))
        twiddles = _roots(sign * np.outer(np.arange(1, radix), np.arange(runs)), runs * radix)
        table = self._table(twiddles.repeat(run, 1) if together > 1 else twiddles)

        def twiddle(k: int, first: Index, lanes: int) -> _Complex:
            if together > 1:
                return table.load(((k - 1) * runs + first) * run, lanes)
            return table.load((k - 1) * runs + first, 1).each(lambda part: _spread(part, lanes))

        with self.vectors(runs, together) as (first, _), self.vectors(run) as (at, width):
            lanes = together * width
            x = [self.here.load((j * runs + first) * run + at, lanes) for j in range(radix)]
            forward = self._butterfly(x, lanes)
            y = [forward[-sign * k % radix] for k in range(radix)]
            y = [self._keep(value) * twiddle(k, first, lanes) if k and runs > 1 else value for k, value in enumerate(y)]
            if together > 1:
                self._there.store(first * radix * run, y, lanes, run)
            else:
                for k, value in enumerate(y):
                    self._there.store((first * radix + k) * run + at, [value], lanes)
        self.here, self._there = self._there, self.here

    def _keep(self, x: _Complex) -> _Complex:
        return x.each(lambda part: _kept(self.routine, part))

    def _butterfly(self, x: Sequence[_Complex], lanes: int) -> list[_Complex]:
        """The forward transform of a few vectors. Opposite terms share a cosine and a sine, and so do opposite bins."""
        radix = len(x)
        if radix == 2:
            return [x[0] + x[1], x[0] - x[1]]
        if radix == 4:
            a, b, c, d = map(self._keep, (x[0] + x[2], x[0] - x[2], x[1] + x[3], x[1] - x[3]))
            second, last = b.turned(d)
            return [a + c, second, a - c, last]
        half = range(1, radix // 2 + 1)
        sums, differences = {j: self._keep(x[j] + x[-j]) for j in half}, {j: self._keep(x[j] - x[-j]) for j in half}
        y = [reduce(add, sums.values(), x[0])] * radix
        for k in half:
            angle = 2 * math.pi * k / radix
            even = reduce(add, (self.scaled(sums[j], math.cos(angle * j), lanes) for j in half), x[0])
            odd = reduce(add, (self.scaled(differences[j], math.sin(angle * j), lanes) for j in half))
            y[k], y[-k] = self._keep(even).turned(self._keep(odd))
        return y


def _transform(op: Fourier, frame: _Frame, length: int, x: Pointer, window: Pointer | None, y: Pointer) -> None:
    """`length` is half the operator's if real samples go in pairs."""
    takes_pairs = length < op.length and not op.inverse

    def samples(at: Index, lanes: int) -> _Complex:
        if op.parts == 1 and not takes_pairs:
            value = _Complex(_load(x + at, lanes), frame.number(0, lanes))
        else:
            value = _pairs(x + 2 * at, lanes)
        if window is None:
            return value
        if takes_pairs:
            weights = _pairs(window + 2 * at, lanes)
            return _Complex(value.real * weights.real, value.imag * weights.imag)
        weight = _load(window + at, lanes)
        return value.each(lambda part: part * weight)

    frame.fill(length + op.gives_real, samples)
    if op.gives_real:
        frame.here.imag[0] = frame.here.imag[length] = frame.number(0, 1)  # a real signal has none there
        frame.untangle(length, length, 1)
    frame.transform(length, 1 if op.inverse else -1)
    if takes_pairs:
        frame.here.store(length, [frame.here.load(0, 1)], 1)  # a spectrum repeats
        frame.untangle(length, length + 1, -1)
    with frame.vectors(math.prod(op.frame_shape) // 2) as (at, lanes):
        value = frame.scaled(frame.here.load(at, lanes), 1 / length if op.inverse else 1, lanes)
        _store(y + 2 * at, [value.real, value.imag], lanes)


def _pairs(pointer: Pointer, lanes: int) -> _Complex:
    both = _load(pointer, 2 * lanes)
    return _Complex(*(tirx.Shuffle([both], list(range(part, 2 * lanes, 2))) for part in (0, 1)))


def schedule(op: Fourier, signature: Signature, settings: Settings, functions: Functions) -> Kernel:
    routine = Routine(functions)
    x, window = routine.pointer(op.dtype), routine.pointer(op.dtype) if op.windowed else None
    y, constants, scratch = (routine.pointer(dtype) for dtype in (op.dtype, "uint8", op.dtype))
    (signals, samples, frames, step), _ = list(map(routine.integer, signature.integers)), routine.context()
    is_paired = op.gives_real or (op.onesided and op.parts == 1 and op.length % 2 == 0)
    length = op.length // 2 if is_paired else op.length
    frame = _Frame(routine, constants, scratch, _padded(length) + 1, settings.machine)
    with routine.loop(signals) as signal, routine.loop(frames) as number:
        source = x + routine.let((signal * samples + number * step) * op.parts)
        target = y + routine.let((signal * frames + number) * math.prod(op.frame_shape))
        _transform(op, frame, length, source, window, target)
    return Kernel(routine.finish(), frame.constants, frame.scratch.size)
