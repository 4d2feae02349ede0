"""`build` and `tune`."""

import time
from itertools import accumulate
from typing import Any

import tvm_rnn
from tvm_rnn import arguments
from tvm_rnn.cli.inspecting import layer_lines, stream_lines
from tvm_rnn.cli.report import Report, chart, check_plot, table
from tvm_rnn.runtime import library


def build(model: str, output: str, **options: Any) -> Report:
    path = tvm_rnn.build(tvm_rnn.read(model), output, **options)
    manifest, header = library.read(path).manifest, path.with_suffix(".h")
    summary = f"wrote {path} and {header} for {manifest['target']['core']}, in {manifest['precision']}"
    return Report(
        {"library": str(path), "header": str(header), **manifest},
        [*layer_lines(manifest), *stream_lines(manifest), summary],
    )


def tune(model: str, seconds: float, started: float, plot: str | None, **options: Any) -> Report:
    from tvm_rnn.tuning.tuner import cost_text

    check_plot(plot)
    source = tvm_rnn.read(model)
    left = max(arguments.positive("seconds", seconds) - (time.monotonic() - started), 0.01)
    kernels = tvm_rnn.tune(source, seconds=left, **options)
    if plot:
        with chart(plot, "trial", "time relative to the default") as axes:
            for kernel in kernels:
                ratios = [ratio for ratio in kernel["trials"] if ratio is not None]
                (line,) = axes.plot(list(accumulate(ratios, min)), drawstyle="steps-post", label=kernel["name"])
                axes.plot(ratios, ".", color=line.get_color(), alpha=0.4)
    rows = [
        (
            k["name"],
            len(k["trials"]),
            cost_text(k["before"], k["origin"]),
            cost_text(k["after"], k["origin"]),
            f"{k['before'] / k['after']:.2f}x",
        )
        for k in kernels
    ]
    return Report(kernels, table([("kernel", "trials", "before", "after", "speed-up"), *rows]))
