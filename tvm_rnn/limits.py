"""Sizes beyond which a model is refused at once. Each is far above any recurrent model for a phone."""

from tvm_rnn.errors import mismatch

FILE_BYTES = 2**31 - 1  # also the most that a protocol buffer can hold
TENSOR_ELEMENTS = 2**30
NODES = 20_000


def check(thing: str, found: int, limit: int) -> None:
    if found > limit:
        raise mismatch(thing, f"at most {limit:,}", f"{found:,}")
