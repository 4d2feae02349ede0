"""Searches a model's precisions and its kernels' choices on a device, and logs what it finds."""

from tvm_rnn.tuning.tuner import tune

__all__ = ["tune"]
