"""`demo`: pronounces words with g2p_en's GRU, by Kyubyong Park and Jongseok Kim (Apache-2.0)."""

import platform
import string
import sys
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import tvm_rnn
from tvm_rnn import layers, loading
from tvm_rnn.cli.report import Report
from tvm_rnn.errors import Error
from tvm_rnn.support.files import scratch_folder
from tvm_rnn.target import microcontrollers

_LETTERS = {letter: number for number, letter in enumerate(string.ascii_lowercase, 3)}
_UNKNOWN_LETTER, _END_OF_WORD, _START, _STOP, _FIRST_PHONEME, _MOST_PHONEMES = 1, 2, 2, 3, 4, 20
_PHONEMES = """AA0 AA1 AA2 AE0 AE1 AE2 AH0 AH1 AH2 AO0 AO1 AO2 AW0 AW1 AW2 AY0 AY1 AY2 B CH D DH EH0 EH1 EH2 ER0 ER1 ER2
EY0 EY1 EY2 F G HH IH0 IH1 IH2 IY0 IY1 IY2 JH K L M N NG OW0 OW1 OW2 OY0 OY1 OY2 P R S SH T TH UH0 UH1 UH2 UW UW0 UW1
UW2 V W Y Z ZH""".split()  # noqa: SIM905


class Pronouncer(ExitStack):
    """An encoder and a decoder, built with `options` and loaded on a device."""

    def __init__(self, device: str, suffix: str = ".so", **options: Any) -> None:
        super().__init__()
        with np.load(_checkpoint()) as weights:
            encoder, decoder = (
                [
                    layers.Embedding(weights[f"{part}_emb"]),
                    layers.GRU(*(weights[f"{part}_{name}"] for name in ("w_ih", "w_hh", "b_ih", "b_hh"))),
                ]
                for part in ("enc", "dec")
            )
            decoder.append(layers.Dense(weights["fc_w"], weights["fc_b"]))
        with scratch_folder() as folder:
            paths = (
                tvm_rnn.build(
                    tvm_rnn.Sequential(*encoder), Path(folder, f"encoder{suffix}"), outputs=["h_n"], **options
                ),
                tvm_rnn.build(
                    tvm_rnn.Sequential(*decoder),
                    Path(folder, f"decoder{suffix}"),
                    outputs=["y"],
                    shapes={"x": (1, 1)},
                    **options,
                ),
            )
            self._encoder, self._decoder = (self.enter_context(tvm_rnn.load(path, device)) for path in paths)

    def __call__(self, word: str) -> list[str]:
        letters = [_LETTERS.get(letter, _UNKNOWN_LETTER) for letter in word.lower()] + [_END_OF_WORD]
        inputs = {"x": [[_START]], "h0": self._encoder.run({"x": np.array(letters)[:, None]})["h_n"]}
        stream, phonemes = self._decoder.stream(), []
        for _ in range(_MOST_PHONEMES):
            if (best := int(stream.run(inputs)["y"].argmax())) == _STOP:
                break
            phonemes += [_PHONEMES[best - _FIRST_PHONEME]] if best >= _FIRST_PHONEME else []
            inputs = {"x": [[best]]}
        return phonemes


def demo(words: list[str], device: str | None) -> Report:
    words = words or ["activationist", "recurrent", "compiler"]
    device = device or ("local" if (platform.system(), platform.machine()) == ("Linux", "aarch64") else "emulator")
    with closing(loading.connect(device)) as session:
        target = getattr(session, "core", "host")
        print(f"compiling the g2p model for {target}", file=sys.stderr)
        suffix = ".a" if getattr(session, "os", "") == microcontrollers.SYSTEM else ".so"
        with Pronouncer(device, suffix, target=target) as pronounce:
            spoken = [" ".join(pronounce(word)) for word in words]
        where = f"{device}, under QEMU" if getattr(session, "emulated", False) else device
        print(f"ran on {session.cpu.architecture} ({where})", file=sys.stderr)
    return Report(dict(zip(words, spoken, strict=True)), spoken)


def _checkpoint() -> Path:
    try:  # importing the package would start a download
        return Path(str(metadata.distribution("g2p_en").locate_file("g2p_en/checkpoint20.npz")))
    except metadata.PackageNotFoundError:
        raise Error("the demo's weights are in the g2p_en package: install tvm-rnn with its [demo] extra") from None
