"""Denoises 16 kHz speech with GTCRN, a frame at a time as a live call would, on any device.

    python examples/denoise.py gtcrn.onnx noisy.wav clean.wav --device ssh://pi@raspberrypi

docs/models.md says where gtcrn.onnx comes from.
"""

import argparse
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np

import tvm_rnn

RATE, FRAME, HOP = 16_000, 512, 256
WINDOW = np.sqrt(np.hanning(FRAME + 1)[:-1])  # applied twice, its overlaps sum to one
CARRY = {f"{cache}_out": cache for cache in ("conv_cache", "tra_cache", "inter_cache")}


def read_wav(path: str) -> np.ndarray:
    try:
        with wave.open(path) as file:
            if (file.getframerate(), file.getsampwidth()) != (RATE, 2):
                found = f"{8 * file.getsampwidth()}-bit samples at {file.getframerate()} Hz"
                sys.exit(f"{path}: expected 16-bit samples at {RATE} Hz, found {found}")
            data, channels = file.readframes(file.getnframes()), file.getnchannels()
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"cannot read {path} as a PCM WAV file: {error}")
    return np.frombuffer(data, "<i2", len(data) // (2 * channels) * channels).reshape(-1, channels).mean(axis=1) / 32768


def write_wav(path: str, samples: np.ndarray) -> None:
    with open(path, "wb") as output, wave.open(output, "wb") as file:
        file.setparams((1, 2, RATE, len(samples), "NONE", ""))
        file.writeframes(np.clip(np.rint(samples * 32768), -32768, 32767).astype("<i2").tobytes())


def denoise(model: str, noisy: np.ndarray, device: str) -> tuple[np.ndarray, list[float]]:
    """The clean samples, and the seconds that the model took for each frame."""
    padded = np.pad(noisy, (HOP, FRAME))
    clean, seconds = np.zeros_like(padded), []
    with tempfile.TemporaryDirectory() as folder:
        library = tvm_rnn.build(tvm_rnn.read(model), Path(folder, "gtcrn.so"), device=device)
        with tvm_rnn.load(library, device) as net:
            stream = net.stream(carry=CARRY)
            for start in range(0, len(padded) - FRAME + 1, HOP):
                spectrum = np.fft.rfft(padded[start : start + FRAME] * WINDOW).astype(np.complex64)
                began = time.perf_counter()
                enhanced = stream.run({"mix": spectrum.view(np.float32).reshape(1, -1, 1, 2)})["enh"]
                seconds.append(time.perf_counter() - began)
                clean[start : start + FRAME] += np.fft.irfft(enhanced.ravel().view(np.complex64)) * WINDOW
    return clean[HOP : HOP + len(noisy)], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="GTCRN's streaming ONNX file")
    parser.add_argument("noisy", help="the WAV file to read")
    parser.add_argument("clean", help="the WAV file to write")
    parser.add_argument("--device", default="local")
    options = parser.parse_args()
    try:
        clean, seconds = denoise(options.model, read_wav(options.noisy), options.device)
        write_wav(options.clean, clean)
    except (tvm_rnn.Error, OSError) as error:
        sys.exit(str(error))
    median, p99 = np.percentile(seconds, [50, 99]) * 1000
    deadline = 1000 * HOP / RATE
    print(f"{median:.2f} ms per frame (p99 {p99:.2f} ms) on {options.device}, against a deadline of {deadline:.0f} ms")
    if options.device != "local":
        print("That includes the round trip to the device. `tvm-rnn bench` times on the device itself.")


if __name__ == "__main__":
    main()
