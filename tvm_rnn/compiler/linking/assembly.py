"""Compiles kernels with LLVM. They come as text, because LLVM ends the process if it cannot write an object file."""

import re
from collections.abc import Iterator
from itertools import pairwise

import tvm
from tvm import tirx

from tvm_rnn.schedules.backends.assembly import wrappers
from tvm_rnn.schedules.routine import Functions
from tvm_rnn.target.description import Target

_ACCESS = re.compile(r"\s*(ld|st|prf)\w+\s")
_MULTIPLY_ACCUMULATE = re.compile(r"\s*(madd|msub|[su]maddl|[su]msubl)\s+x")
_INSTRUCTION = re.compile(r"\s+[a-z]")  # not a label, a directive or a comment


def machine_code(functions: Functions, target: Target, prefix: str = "") -> Iterator[tvm.runtime.Module]:
    """TVM lets one function's promise that its pointers never overlap hold for its whole module, so those go apart."""
    llvm, generate = target.llvm, tvm.get_global_func("target.build.llvm")

    def named(name: str, function: tirx.PrimFunc) -> tirx.PrimFunc:
        function = target.machine.finished(function).with_attr("target", llvm)
        return function.with_attr("global_symbol", prefix + name) if "global_symbol" in function.attrs else function

    for promises in False, True:
        chosen = {
            name: named(name.name_hint, function)
            for name, function in functions.by_name.items()
            if promises == ("tirx.noalias" in function.attrs)
        }
        if wrapper := wrappers(chosen.values()):
            name, function = next(iter(chosen.items()))  # a module imports each only once
            chosen[name] = function.with_body(
                tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(wrapper), function.body)
            )
        if chosen:
            yield generate(tirx.transform.LowerIntrin()(tvm.IRModule(chosen)), llvm)


def assembly(functions: Functions, target: Target, prefix: str) -> Iterator[str]:
    """Every symbol has the prefix, even TVM's conversions of half precision, which use the target's extensions too."""
    for module in machine_code(functions, target, prefix):
        text = re.sub("__(?=truncsfhf2|extendhfsf2|share_task)", prefix, module.inspect_source("asm"))
        yield target.traits.assembler_prelude(target.features) + (
            without_erratum_835769(text) if target.suits_cortex_a53 else text
        )


def without_erratum_835769(text: str) -> str:
    """A Cortex-A53 may get a 64-bit multiply-accumulate wrong straight after a memory access, so a NOP parts them.

    LLVM's own pass does not see the loads in inline assembly.
    """
    lines = text.splitlines(keepends=True)
    for first, second in pairwise([number for number, line in enumerate(lines) if _INSTRUCTION.match(line)]):
        if _ACCESS.match(lines[first]) and _MULTIPLY_ACCUMULATE.match(lines[second]):
            lines[first] += "\tnop\n"
    return "".join(lines)
