"""Runs under an aarch64 Python: one traced call of each RUNNER:FILE, with the inputs saved beside the file."""

import os
import sys
from pathlib import Path

import numpy as np
import runners

for argument in sys.argv[1:]:
    runner, file = argument.split(":", 1)
    run = getattr(runners, runner)(Path(file), dict(np.load(Path(file).with_suffix(".npz"))))
    for _ in range(12):  # until Python has specialised its bytecode
        run()
    os.getppid()
    run()
    os.getppid()
