"""Frames of recorded speech, as the public models expect them."""

import wave

import numpy as np


def samples(models):
    with wave.open(str(models / "gtcrn/mix.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def frames(models, size, hop):
    return np.lib.stride_tricks.sliding_window_view(samples(models), size)[::hop]


def dtln_magnitudes(models):
    return np.abs(np.fft.rfft(frames(models, 512, 128))).astype(np.float32).reshape(-1, 1, 1, 257)
