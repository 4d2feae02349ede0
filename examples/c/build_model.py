"""Builds libfilter.so and libfilter.h for stream.c: a small GRU with made-up weights.

usage: python build_model.py [TARGET]
"""

import sys

import numpy as np

import tvm_rnn
from tvm_rnn import layers

rng = np.random.default_rng(0)
gru = layers.GRU(rng.uniform(-0.3, 0.3, (96, 8)), rng.uniform(-0.3, 0.3, (96, 32)))
model = tvm_rnn.Sequential(gru, layers.Dense(rng.uniform(-0.3, 0.3, (4, 32))))
print(tvm_rnn.build(model, "libfilter.so", target=(*sys.argv, "host")[1], outputs=["y"]))
