"""Builds filter.a and filter.h for main.c: a small GRU with made-up weights, which takes one frame at a time.

usage: python build_model.py TARGET
"""

import sys

import numpy as np

import tvm_rnn
from tvm_rnn import layers

rng = np.random.default_rng(0)
gru = layers.GRU(rng.uniform(-0.3, 0.3, (96, 8)), rng.uniform(-0.3, 0.3, (96, 32)))
model = tvm_rnn.Sequential(gru, layers.Dense(rng.uniform(-0.3, 0.3, (4, 32))))

if __name__ == "__main__":
    print(tvm_rnn.build(model, "filter.a", sys.argv[1], shapes={"x": (1, 1, 8)}, outputs=["y"]))
