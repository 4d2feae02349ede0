"""Searches each kernel's choices on a device, and logs what it finds."""

from tvm_rnn.tuning.tuner import tune

__all__ = ["tune"]
