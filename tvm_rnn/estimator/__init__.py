"""Estimates time on ARM cores without a board: QEMU says what runs, and a model of the core what it costs."""

from tvm_rnn.estimator.libraries import by_layer, of_library, price_call, profile, trace_library
from tvm_rnn.estimator.pricing import Estimate, mean, price
from tvm_rnn.estimator.profiles import Profile, profile_trace
from tvm_rnn.estimator.tracing import Trace, trace

__all__ = [
    "Estimate",
    "Profile",
    "Trace",
    "by_layer",
    "mean",
    "of_library",
    "price",
    "price_call",
    "profile",
    "profile_trace",
    "trace",
    "trace_library",
]
