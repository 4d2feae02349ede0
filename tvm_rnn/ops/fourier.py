"""The discrete Fourier transform. A last axis holds a real value, or a real and an imaginary part."""

from dataclasses import dataclass

from tvm_rnn.ops.base import Dim, Operator, Port


@dataclass(frozen=True)
class Fourier(Operator):
    """Of each frame of each signal. Frames start `step` samples apart, and lie within their signal.

    One side is the first `length // 2 + 1` bins. The inverse of one side is real, and needs an even length.
    """

    length: int
    parts: int  # of each sample of x
    inverse: bool  # which also divides by the length
    onesided: bool
    windowed: bool
    dtype: str

    sizes = ("signals", "samples", "frames", "step")

    @property
    def gives_real(self) -> bool:
        return self.inverse and self.onesided

    @property
    def frame_shape(self) -> tuple[int, int]:
        """Of the result."""
        return (self.length, 1) if self.gives_real else (self.length // 2 + 1 if self.onesided else self.length, 2)

    def inputs(self, *sizes: Dim) -> dict[str, Port]:
        window = {"window": Port([self.length], self.dtype)} if self.windowed else {}
        return {"x": Port([*sizes[:2], self.parts], self.dtype), **window}

    def outputs(self, *sizes: Dim) -> dict[str, Port]:
        return {"y": Port([sizes[0], sizes[2], *self.frame_shape], self.dtype)}
