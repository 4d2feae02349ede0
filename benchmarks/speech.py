"""Recorded speech, as the public models expect it. `models` is their folder."""

import wave
from pathlib import Path

import numpy as np


def samples(models: Path) -> np.ndarray:
    with wave.open(str(models / "gtcrn/mix.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def frames(models: Path, size: int, hop: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(samples(models), size)[::hop]


def dtln_magnitudes(models: Path) -> np.ndarray:
    return np.abs(np.fft.rfft(frames(models, 512, 128))).astype(np.float32).reshape(-1, 1, 1, 257)


def deep_filter_features(models: Path) -> dict[str, np.ndarray]:
    """Close to DeepFilterNet's own. The recording stops at 8 kHz, so the bins above hold faint noise."""
    window = np.sin(np.pi / 2 * np.sin(np.pi * (np.arange(320) + 0.5) / 320) ** 2)
    low = np.fft.rfft(frames(models, 320, 160) * window) / 320
    spectra = np.hstack([low, np.random.default_rng(0).normal(0, 1e-5, (len(low), 481 - 161))])
    edges = np.maximum(np.expm1(np.linspace(0, np.log1p(24000 / 228.8), 33)) * 228.8 / 50, 2 * np.arange(33)).astype(
        int
    )
    decibels = 10 * np.log10(np.add.reduceat(np.abs(spectra) ** 2, edges[:-1], 1) / np.diff(edges) + 1e-10)
    erb = (decibels - decibels.mean(0)) / 40
    bins = spectra[:, :96] / np.sqrt(np.abs(spectra[:, :96]).mean(0))
    return {"feat_erb": erb[None, None].astype("f4"), "feat_spec": np.array([[bins.real, bins.imag]], "f4")}
