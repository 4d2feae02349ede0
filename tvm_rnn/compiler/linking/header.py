"""The C interface under a model's own names: its header, and the functions that forward to entry.c."""

import re
import zlib
from pathlib import Path
from string import Template
from typing import Any

from tvm_rnn.compiler.linking import c_text
from tvm_rnn.compiler.linking.interface import null_codes
from tvm_rnn.runtime.library import (
    CANNOT_STREAM,
    FIRST_CHECK,
    FIRST_WEIGHTS_REFUSAL,
    STATUS_TEXTS,
    UNSUITED,
    WRONG_COUNT,
)
from tvm_rnn.support.rates import known_rate

_NULL_INPUTS = 7  # as in entry.c
_FORWARDERS = Template("""
#include "model.h"
#define DIMS_OF(dims) (dims ? (const int64_t[]){$dims} : (const int64_t[]){$absent})
EXPORT size_t ${name}_workspace_size(const ${name}_dims *dims) { return workspace_size(DIMS_OF(dims), NULL); }
EXPORT size_t ${name}_workspace_size_for(const ${name}_dims *dims, const ${name}_outputs *outputs) {
  return workspace_size(DIMS_OF(dims), outputs ? (void *[]){$outputs} : NULL);
}
EXPORT size_t ${name}_state_size(const ${name}_dims *dims) { return state_size(DIMS_OF(dims)); }
EXPORT int ${name}_reset(const ${name}_dims *dims, void *state) { return reset(DIMS_OF(dims), state); }
static INLINED int run_structs(const ${name}_dims *dims, const ${name}_inputs *inputs, const ${name}_outputs *outputs,
                               void *state, void *workspace, size_t size, Context *context) {
  if (!inputs || !outputs) return inputs ? NULL_OUTPUTS : NULL_INPUTS;
  context->weights = $weights;
  return run(DIMS_OF(dims), (void *[]){$inputs}, (void *[]){$outputs}, state, workspace, size, context);
}
EXPORT int ${name}_run(const ${name}_dims *dims, const ${name}_inputs *inputs, const ${name}_outputs *outputs,
                       void *state, void *workspace, size_t size) {
  return run_structs(dims, inputs, outputs, state, workspace, size, &(Context){0});
}
EXPORT int ${name}_run_parallel(const ${name}_dims *dims, const ${name}_inputs *inputs, const ${name}_outputs *outputs,
                                void *state, void *workspace, size_t size, ${name}_parallel_for *threads, void *pool) {
  return run_structs(dims, inputs, outputs, state, workspace, size, &(Context){threads, pool});
}
EXPORT const char *${name}_error(int code) {
  switch (code) {
$texts
    default: return "unknown error code";
  }
}
""")
_COUNTING_FORWARDERS = Template("""
EXPORT int ${name}_capacity(const ${name}_dims *dims, ${name}_counts *counts) {
  return counts ? capacity(DIMS_OF(dims), (int64_t *)counts) : NULL_ARGUMENT;
}
EXPORT int ${name}_run_counted(const ${name}_dims *dims, const ${name}_inputs *inputs, const ${name}_outputs *outputs,
                               ${name}_counts *counts, void *state, void *workspace, size_t size) {
  if (!inputs || !outputs) return inputs ? NULL_OUTPUTS : NULL_INPUTS;
  return run_counted(DIMS_OF(dims), (void *[]){$inputs}, (void *[]){$outputs}, state, workspace, size,
                     &(Context){.count = (int64_t *)counts, .weights = $weights});
}
""")
_STREAM_FORWARDERS = Template("""
EXPORT int ${name}_flush(const ${name}_dims *dims, const ${name}_inputs *inputs, const ${name}_outputs *outputs,
                         ${name}_counts *counts, void *state, void *workspace, size_t size) {
  static const ${name}_inputs none;
  if (!outputs) return NULL_OUTPUTS;
  if (!inputs && IS_SWAPPABLE) return NULL_INPUTS;  // as the library's own weights may be the wrong ones
  if (!inputs) inputs = &none;
  return flush(DIMS_OF(dims), (void *[]){$inputs}, (void *[]){$outputs}, state, workspace, size,
               &(Context){.count = (int64_t *)counts, .weights = $weights});
}
""")
_WEIGHTS_FORWARDERS = Template("""
EXPORT size_t ${name}_weights_size(void) { return weights_size(); }
EXPORT size_t ${name}_pack_workspace_size(void) { return packing_room(); }
EXPORT int ${name}_pack(const float *values, size_t count, void *weights, size_t size, void *workspace, size_t room) {
  return pack(values, count, weights, size, workspace, room);
}
""")


class CInterface:
    def __init__(self, stem: str, manifest: dict[str, Any]) -> None:
        # Two stems in another script must not both shrink to the same prefix.
        stem += "" if stem.isascii() else f"_{zlib.crc32(stem.encode(errors='surrogateescape')):08x}"
        self.manifest, self.name = manifest, c_text.identifiers([stem])[0].rstrip("_")
        self.dims = c_text.identifiers(manifest["dims"])
        names = "|".join(map(re.escape, sorted(manifest["dims"], key=len, reverse=True))) or "(?!)"
        self._dim_names = re.compile(rf"(?<!\w)(?:{names})(?!\w)")
        self.fields = {side: c_text.identifiers(t["name"] for t in manifest[side]) for side in ("inputs", "outputs")}
        self.parameters = manifest.get("parameters")
        self._weights = c_text.identifiers([*(t["name"] for t in manifest["inputs"]), "weights"])[-1]

    def header(self, constants: str = "") -> str:
        weights = self.parameters and f"  const void *{self._weights}; /* from pack, or NULL for the library's own */"
        return Template(Path(__file__).with_name("header.h").read_text("utf-8")).substitute(
            name=self.name,
            guard=self.name.upper(),
            core=" and ".join(variant["core"] for variant in self.manifest["variants"]),
            precision=self.manifest["precision"],
            threads=self.manifest["threads"],
            dims="\n".join(f"  int64_t {dim};" for dim in self.dims or ["unused"]),
            inputs="\n".join(filter(None, [self._members("inputs", "const "), weights])) or "  const void *unused;",
            outputs=self._members("outputs", ""),
            constants=self._sound() + constants,
            stream=self._stream(),
            weights=self._swapping(),
        )

    def _sound(self) -> str:
        guard, rate, loudness = self.name.upper(), known_rate(self.manifest), self.manifest.get("loudness")
        lines = [f"#define {guard}_SAMPLE_RATE {rate} /* in Hz */"] if rate else []
        if loudness is not None:
            lines.append(f"#define {guard}_LOUDNESS ({loudness}) /* in dB, with the library's own weights */")
        return "\n".join(["", *lines, ""]) if lines else ""

    def _swapping(self) -> str:
        if not (described := self.parameters):
            return ""
        guard, text = self.name.upper(), described["architecture"]
        listing = (f" * {w['start']:>9} {c_text.string(w['name'])} {w['shape']}" for w in described["weights"])
        return Template(Path(__file__).with_name("weights.h").read_text("utf-8")).substitute(
            described,
            name=self.name,
            guard=guard,
            field=self._weights,
            listing="\n".join(listing),
            architecture=f"#define {guard}_ARCHITECTURE {c_text.string(text)}\n" * bool(text),
        )

    def _counting(self) -> str:
        if not self.manifest["stream"] and not any("counted" in spec for spec in self.manifest["outputs"]):
            return ""
        return Template(Path(__file__).with_name("counting.h").read_text("utf-8")).substitute(
            name=self.name, counts="\n".join(f"  int64_t {field};" for field in self.fields["outputs"])
        )

    def _stream(self) -> str:
        if not (stream := self.manifest["stream"]):
            return self._counting() and self._counting() + "\n"
        guard, lags = self.name.upper(), list(zip(self.fields["outputs"], stream["outputs"].values(), strict=True))
        lines = [f"#define {guard}_STRIDE {stream['stride']}"]
        for key in "delay", "tail":
            lines += [f"#define {guard}_{key.upper()}_{field.upper()} {lag[key]}" for field, lag in lags]
        return Template(Path(__file__).with_name("stream.h").read_text("utf-8") + "\n").substitute(
            name=self.name, constants="\n".join(lines), counting=self._counting()
        )

    def _members(self, side: str, qualifier: str) -> str:
        lines, carried = [], self.manifest["carry"].values() if side == "inputs" else self.manifest["carry"]
        for field, tensor in zip(self.fields[side], self.manifest[side], strict=True):
            shape = ", ".join(str(dim).replace("*", "x") for dim in tensor["shape"])
            note = ", optional" * bool(tensor.get("optional") or tensor.get("state"))
            note += ", carried in the state" * (tensor["name"] in carried)
            note += f", counted along axis {tensor['counted']}" if "counted" in tensor else ""
            comment = f"{c_text.string(tensor['name'])} [{c_text.string(shape)[1:-1]}]{note}"
            lines.append(f"  {qualifier}{c_text.type_name(tensor['dtype'])} *{field}; /* {comment} */")
        return "\n".join(lines)

    def _texts(self) -> dict[int, str]:
        texts, (inputs, first_output) = dict(STATUS_TEXTS), null_codes(self.manifest)
        texts[2] += ", or dims is NULL" * bool(self.dims)
        texts[CANNOT_STREAM] = self.manifest["stream_refusal"] or texts[CANNOT_STREAM]
        pointers = dict(enumerate(("inputs", "outputs", "workspace", "state"), _NULL_INPUTS))
        pointers |= {code: f"inputs->{self.fields['inputs'][number]}" for number, code in inputs.items()}
        texts |= {code: f"{STATUS_TEXTS[1]}: {pointer}" for code, pointer in pointers.items()}
        if self.manifest.get("needs_state"):
            texts[_NULL_INPUTS + 3] += f". A run without one needs {self.name}_state_size more bytes of workspace"
        for code, field in enumerate(self.fields["outputs"], first_output):
            texts[code] = (
                f"outputs->{field} is NULL, so the workspace needs the size from {self.name}_workspace_size_for"
            )
        for code, check in enumerate(self.manifest["checks"], FIRST_CHECK):
            limit = self._dim_names.sub(self._field, str(check["limit"]))
            texts[code] = f"{check['name']}: expected {check['expected'].format(limit=limit)}"
        if self.parameters:
            texts[WRONG_COUNT] += f": expected {self.parameters['count']}"
            texts |= dict(enumerate(self.parameters["refusals"], FIRST_WEIGHTS_REFUSAL))
        return texts | {each["code"]: self._unsuited(each["message"]) for each in self.manifest["requirements"]}

    def _field(self, dim: re.Match[str]) -> str:
        return f"dims->{self.dims[self.manifest['dims'].index(dim[0])]}"

    def _unsuited(self, message: str) -> str:
        """A constant text cannot hold the sizes that were found, so it names the fields that gave them."""
        expected, _, found = message.partition(", found ")
        fields = " and ".join(dict.fromkeys(map(self._field, self._dim_names.finditer(found))))
        is_formula = fields or re.search(r"\bpass\b", found)  # a loop's counter
        return f"{UNSUITED}: {expected if is_formula else message}" + f": check {fields}" * bool(fields)

    def forwarders(self) -> str:
        text = _FORWARDERS.template + _COUNTING_FORWARDERS.template * bool(self._counting())
        text += _STREAM_FORWARDERS.template * bool(self.manifest["stream"])
        text += _WEIGHTS_FORWARDERS.template * bool(self.parameters)
        return Template(text).substitute(
            name=self.name,
            dims=", ".join([*(f"dims->{dim}" for dim in self.dims), "0"]),
            weights=f"inputs->{self._weights}" if self.parameters else "NULL",
            absent=", ".join(["-1"] * (len(self.dims) + 1)),
            inputs=", ".join([*(f"(void *)inputs->{field}" for field in self.fields["inputs"]), "NULL"]),
            outputs=", ".join(f"outputs->{field}" for field in self.fields["outputs"]),
            texts="\n".join(f"    case {code}: return {c_text.string(text)};" for code, text in self._texts().items()),
        )
